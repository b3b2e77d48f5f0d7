"""From an architecture's name and options to a model with fresh weights and a true `pretrained_cfg`."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

from torch import nn

from zoo.errors import InputError
from zoo.models import from_timm, from_torchvision
from zoo.models.published import per_channel
from zoo.registry import FAMILIES, REGISTRY
from zoo.supernets.base import SEARCH_OPTIONS, Supernet
from zoo.util.checks import MAX_IMAGE_SIZE, check_int, short_repr, suggest

Builder = Callable[..., nn.Module]
COMMON_OPTIONS = ("weights", "scratch", "image_size", "features_only", "out_indices", "global_pool", "seed")
Size = tuple[int, int]


def builder_of(architecture: str) -> Builder | None:
    """The function that builds one of our models. None for a model that timm builds."""
    if architecture.startswith(from_torchvision.PREFIX) and architecture in from_torchvision.torchvision_names():
        return partial(from_torchvision.torchvision_model, architecture)
    if (entry := (REGISTRY | FAMILIES).get(architecture)) is None:
        return None
    sizes = {"num_classes": entry.cfg["num_classes"], "in_chans": entry.cfg["input_size"][0]} if entry.cfg else {}
    return partial(pkgutil.resolve_name(entry.builder), *entry.args, **sizes)


def keywords(builder: Builder) -> list[str]:
    """A builder that is a `Supernet`, or says that it returns one, takes the options of every supernet too."""
    function: Any = builder.func if isinstance(builder, partial) else builder
    made = function if isinstance(function, type) else get_type_hints(function).get("return")
    searches = isinstance(made, type) and issubclass(made, Supernet)
    return [*inspect.signature(builder).parameters, *SEARCH_OPTIONS * searches]


def image_sides(value: Any) -> Size | None:
    if value is None:
        return None
    sides = value if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2:
        raise InputError(f"image_size must be a side or (height, width), not {short_repr(value)}")
    return check_int("image_size", sides[0], 1, MAX_IMAGE_SIZE), check_int("image_size", sides[1], 1, MAX_IMAGE_SIZE)


def build(
    architecture: str,
    num_classes: int | None,
    in_chans: int | None,
    options: dict[str, Any],
    size: Size | None,
    seed: int | None,
) -> Any:
    """A model with fresh weights. `size` and `seed` go to the builders that have a use for them."""
    if (builder := builder_of(architecture)) is None:
        return from_timm.timm_model(architecture, num_classes, in_chans, seed=seed, **options)
    known = keywords(builder)
    for key in options:
        if key not in known:
            own = [name for name in known if name not in ("num_classes", "in_chans", *COMMON_OPTIONS)]
            hint = suggest(key, [*known, *COMMON_OPTIONS]) or f"; its own are {', '.join(own)}"
            raise InputError(f"{architecture} has no option {key}{hint}")
    side = size[0] if size and size[0] == size[1] else size
    offered = {"num_classes": num_classes, "in_chans": in_chans, "image_size": side, "seed": seed}
    options = options | {key: value for key, value in offered.items() if value is not None and key in known}
    model = builder(**{key: value for key, value in options.items() if key not in SEARCH_OPTIONS})
    if isinstance(model, Supernet):
        model.configure(**{key: value for key, value in options.items() if key in SEARCH_OPTIONS})
    return model


def settle_cfg(model: Any, architecture: str, cfg: dict[str, Any], size: Size | None) -> None:
    """Gives the model `cfg`, corrected for the classes, channels and image size that it was built with."""
    cfg = {**cfg, "architecture": architecture, "num_classes": model.num_classes}
    if size and size != tuple(cfg["input_size"][1:]):
        for key in ("test_input_size", "test_crop_pct", "pool_size"):
            cfg.pop(key, None)
    cfg["input_size"] = (model.in_chans, *(size or cfg["input_size"][1:]))
    if cfg.get("test_input_size"):
        cfg["test_input_size"] = (model.in_chans, *cfg["test_input_size"][1:])
    for key in ("mean", "std"):
        cfg[key] = per_channel(cfg[key], model.in_chans)
    if len(cfg.get("label_names") or ()) != model.num_classes:
        cfg.pop("label_names", None)
    model.pretrained_cfg = model.default_cfg = cfg
