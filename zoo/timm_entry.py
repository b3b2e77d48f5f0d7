"""Registers our models with timm when it is imported. Through timm, options have the meaning that timm gives them.

Any module of ours that imports timm may be half loaded at that moment, so none is imported before a model is built.
"""

from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch
from timm.models import register_model
from torch import nn

from zoo.errors import InputError
from zoo.models.timm_terms import from_timm_terms
from zoo.pretrained.catalog import default_cfg
from zoo.pretrained.config import DATA_KEYS
from zoo.registry import REGISTRY
from zoo.util.checks import short_repr

default_cfgs = {name: default_cfg(name) for name in REGISTRY}  # timm looks for this name in the entry's module.


def _changes(name: str, cfg: Any, overlay: dict[str, Any] | None) -> dict[str, Any]:
    """The fields of the caller's `pretrained_cfg` that differ from the registered one."""
    if isinstance(cfg, str):
        raise InputError(f"{name} has no weights tagged {short_repr(cfg)}; leave the tag out")
    given = (asdict(cfg) if is_dataclass(cfg) and not isinstance(cfg, type) else dict(cfg or {})) | (overlay or {})
    if given.pop("state_dict", None):
        raise InputError(f"{name} takes no state_dict in its pretrained_cfg; give a file, or call load_state_dict")
    return {key: value for key, value in given.items() if value is not None and value != default_cfgs[name].get(key)}


def _create(
    name: str,
    pretrained: bool = False,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> nn.Module:
    from zoo.factory import create_model
    from zoo.pretrained.build import settle_cfg

    changes = _changes(name, pretrained_cfg, pretrained_cfg_overlay)
    options.pop("pretrained_model_args", None)  # A copy of options that are also given by name.
    options = from_timm_terms(options, options.pop("drop_path_rate", None))
    if "img_size" in options:
        options["image_size"] = options.pop("img_size")
    on_hub = changes.get("hf_hub_id") and f"hf-hub:{changes['hf_hub_id']}"
    if changes.get("source") in ("hf-hub", "local-dir"):
        saved = on_hub if changes["source"] == "hf-hub" else Path(changes["file"])
        model = create_model(saved or name, scratch=not pretrained, **options)
        changes = pretrained_cfg_overlay or {}
    else:
        if pretrained and (weights := changes.get("file") or on_hub or changes.get("url")):
            options["weights"] = weights
        model = create_model(name, pretrained, **options)
    if data := {key: changes[key] for key in DATA_KEYS if key in changes}:
        settle_cfg(model, model.pretrained_cfg["architecture"], model.pretrained_cfg | data, None)
    return model.to(device=device, dtype=dtype) if device is not None or dtype is not None else model


def _entry(name: str) -> Callable[..., nn.Module]:
    def entry(pretrained: bool = False, **options: Any) -> nn.Module:
        return _create(name, pretrained, **options)

    entry.__name__ = entry.__qualname__ = name
    return entry


globals().update({name: register_model(_entry(name)) for name in REGISTRY})
