"""Models that timm builds: `timm/NAME`, and the ImageNet-shaped stochastic-depth ResNets."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
import torch
from torch import nn

import router
from zoo.depth.convert import add_stochastic_depth, drop_rates
from zoo.depth.forward import offer_checkpointing
from zoo.errors import InputError
from zoo.models.timm_terms import to_timm_terms
from zoo.util.checks import check_rate, one_line, parameter_count, short_repr, suggest

MAX_TENSORS = 5000
MAX_OPTION = 65_536
# With these, timm would read a file or a host that a config names.
_LOADER_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "device", "pruned", "model_name")
_OUR_OPTIONS = ("drop_rate", "per_sample", "dropout", "seed")
_COMMON_OPTIONS = (*_OUR_OPTIONS, "image_size", "global_pool", "features_only", "out_indices")


def check_stored_options(options: dict[str, Any]) -> None:
    """Refuses options from a file that would make timm load something, or build something absurd."""
    for key, value in options.items():
        if key.startswith(_LOADER_OPTIONS):
            raise InputError(f"model_args.{key} is not allowed in a config")
        waiting = [value]
        while waiting:
            item = waiting.pop()
            if isinstance(item, list | dict):
                waiting.extend(item.values() if isinstance(item, dict) else item)
            elif isinstance(item, int | float) and not abs(item) <= MAX_OPTION:
                raise InputError(f"model_args.{key} holds {short_repr(item)}; the limit is {MAX_OPTION:,}")


@contextmanager
def _size_limit(what: str) -> Iterator[None]:
    thread, sizes = threading.get_ident(), [0, 0]

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and threading.get_ident() == thread:
            sizes[:] = sizes[0] + 1, sizes[1] + parameter.numel()
            parameter_count(what, sizes[1])
            if sizes[0] > MAX_TENSORS:
                raise InputError(f"{what} would need more than {MAX_TENSORS:,} weight tensors, which is the limit")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def check_size(name: str, num_classes: int, options: dict[str, Any]) -> None:
    """Refuses an absurd model before any memory is taken. Only timm knows what its options mean, so we ask it."""
    options = {key: value for key, value in options.items() if key not in _OUR_OPTIONS}
    what = f"{name} with num_classes={num_classes} and model_args {short_repr(options)}"
    for device in ("meta", "cpu"):  # A model that needs real tensors is stopped when it reaches the limit.
        try:
            with _size_limit(what), torch.device(device):
                timm.create_model(name, num_classes=num_classes, **options)
            return
        except InputError:
            raise
        except Exception:  # If it is a wrong option, the real build reports it.
            continue


def timm_model(
    name: str, num_classes: int | None, in_chans: int | None, *, seed: int | None = None, **options: Any
) -> nn.Module:
    """A model that timm builds, from options in our terms. With a `drop_rate`, its blocks skip."""
    for key in options.keys() & {"drop_rate", "dropout"}:
        options[key] = (drop_rates if key == "drop_rate" else check_rate)(key, options[key])
    options, drop_rate = to_timm_terms(options)
    if (per_sample := options.pop("per_sample", False)) and drop_rate is None:
        raise InputError("per_sample needs a drop_rate")
    try:
        model = timm.create_model(name, num_classes=num_classes, in_chans=in_chans, **options)
    except Exception as error:  # timm reports bad options and failed downloads with a dozen error types.
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            hint = suggest(unknown[1], _COMMON_OPTIONS)
            raise InputError(f"timm's {name} has no option {unknown[1]}{hint}") from error
        given = {key: value for key, value in options.items() if key != "pretrained_cfg_overlay"}
        raise InputError(f"timm could not create {name} with {short_repr(given)}: {one_line(error)}") from error
    model.in_chans = in_chans or model.pretrained_cfg["input_size"][0]
    if not hasattr(model, "num_classes"):
        model.num_classes = 0
    if drop_rate is not None:
        return add_stochastic_depth(model, drop_rate, per_sample, seed=seed)
    offer_checkpointing(model)
    return model


def is_timm_name(name: str) -> bool:
    """A plain name, with or without a tag. Anything else could send timm to a host or a folder."""
    return bool(re.fullmatch(r"[\w-]+(\.[\w.-]+)?", name)) and timm.is_model(name)


def size_option(name: str, size: tuple[int, int] | None) -> dict[str, Any]:
    """`img_size`, for the models that timm marks as built for one size."""
    cfg = timm.models.get_pretrained_cfg(name.partition(".")[0])
    if size is None or not (cfg and cfg.fixed_input_size):
        return {}
    return {"img_size": size[0] if size[0] == size[1] else list(size)}


def convert_weights(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Renames an older layout's keys and resamples position tables, with timm's function for the model's family."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(state, model) if convert else state
    except Exception as error:  # Each family fails in its own way on weights of another.
        raise InputError(one_line(error)) from error


def timm_features(model: Any, out_indices: Any, seed: int | None) -> nn.Module:
    """timm picks a wrapper for each family while it builds, so the backbone is built again from the model's recipe."""
    recipe = model.zoo_recipe
    options = recipe.options | {"features_only": True, "out_indices": out_indices}
    if recipe.inherited:
        overlay = {"state_dict": router.strip(model.state_dict()), "custom_load": False, "label_offset": 0}
        overlay |= {"input_size": model.pretrained_cfg["input_size"], "first_conv": ()}  # It is adapted already.
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    features: Any = timm_model(recipe.architecture, None, model.in_chans, seed=seed, **options)
    cfg = {key: value for key, value in model.pretrained_cfg.items() if key not in ("classifier", "label_names")}
    features.pretrained_cfg = features.default_cfg = cfg | {"num_classes": 0}
    return features


def imagenet_resnet(
    depth: int,
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    drop_rate: float | list[float] = 0.5,
    per_sample: bool = False,
    dropout: float = 0.0,
    output_stride: int = 32,
    seed: int | None = None,
) -> nn.Module:
    """timm's ResNet with stochastic depth. Kept branches are scaled up in training, so eval mode is timm's."""
    options = {"drop_rate": drop_rate, "per_sample": per_sample, "dropout": dropout, "output_stride": output_stride}
    return timm_model(f"resnet{depth}.a1_in1k", num_classes, in_chans, seed=seed, **options)
