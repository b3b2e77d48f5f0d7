"""From an architecture's name and options to a model with fresh weights and a true `pretrained_cfg`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

import router
from zoo.errors import InputError
from zoo.latency import open_table
from zoo.models import from_timm, from_torchvision
from zoo.models.cifar_resnet import cifar_resnet
from zoo.models.network import Network
from zoo.models.published import per_channel
from zoo.models.shared import SharedSupernet
from zoo.models.space import open_space
from zoo.models.supernet import Supernet
from zoo.registry import NETWORK, REGISTRY
from zoo.util.checks import MAX_IMAGE_SIZE, check_int, short_repr, suggest
from zoo.util.schema import Amount, validate

Builder = Callable[..., nn.Module]
COMMON_OPTIONS = ("weights", "scratch", "image_size", "features_only", "out_indices", "global_pool", "seed")
Size = tuple[int, int]


def proxyless(
    num_classes: int = 1000,
    in_chans: int = 3,
    *,
    space: Any = "imagenet",
    image_size: int | None = None,
    latency_table: Any = None,
    target_ms: float | None = None,
    latency_loss: str = "budget",
    latency_weight: float | None = None,
    share_weights: bool = False,
    cost_price: float = 0.0,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Supernet:
    """With no table, costs and `target_ms` are in millions of MACs. With no target, the latency loss is zero."""
    space = open_space(space)
    kind = SharedSupernet if validate(bool, share_weights, "share_weights") else Supernet
    model = kind(space, space.image_size if image_size is None else image_size, num_classes, in_chans, dropout)
    model.cost_price = validate(Amount, cost_price, "cost_price")
    if latency_table is not None:
        model.price(open_table(latency_table))
    model.steer(target_ms, latency_loss, latency_weight)
    return router.attach(model, seed)


# Each takes its registry entry's arguments, and then `num_classes`, `in_chans` and its own options by keyword.
BUILDERS: dict[str, Builder] = {
    "cifar_resnet": cifar_resnet,
    "imagenet_resnet": from_timm.imagenet_resnet,
    "supernet": proxyless,
    NETWORK: Network,
}


def builder_of(architecture: str) -> Builder | None:
    """The function that builds one of our models. None for a model that timm builds."""
    if architecture.startswith(from_torchvision.PREFIX) and architecture in from_torchvision.torchvision_names():
        return partial(from_torchvision.torchvision_model, architecture)
    if (entry := REGISTRY.get(architecture)) is None:
        return Network if architecture == NETWORK else None
    sizes = {"num_classes": entry.cfg["num_classes"], "in_chans": entry.cfg["input_size"][0]} if entry.cfg else {}
    return partial(BUILDERS[entry.family], *entry.args, **sizes)


def keywords(builder: Builder) -> list[str]:
    return list(inspect.signature(builder).parameters)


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
    return builder(**options | {key: value for key, value in offered.items() if value is not None and key in known})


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
