"""The registered names. A builder takes `num_classes`, `in_chans` and its own options, all by keyword."""

import fnmatch
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

import router
from zoo.latency import open_table
from zoo.models import published
from zoo.models.cifar_resnet import CIFAR_CFG, cifar_resnet
from zoo.models.from_timm import imagenet_resnet
from zoo.models.network import Network
from zoo.models.space import open_space
from zoo.models.supernet import Supernet

Builder = Callable[..., nn.Module]


@dataclass(frozen=True)
class Entry:
    """`cfg` holds the fields of `pretrained_cfg` that are not ImageNet's."""

    builder: Builder
    cfg: dict[str, Any] = field(default_factory=dict)


def fixed(architecture: str, num_classes: int = 1000, input_size: tuple[int, int, int] = (3, 224, 224)) -> Entry:
    """A fixed MBConv network, from the text form of its architecture."""
    builder = partial(Network, architecture, num_classes=num_classes, in_chans=input_size[0])
    return Entry(builder, {"num_classes": num_classes, "input_size": input_size})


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
    dropout: float = 0.0,
    seed: int | None = None,
) -> Supernet:
    """With no table, costs and `target_ms` are in millions of MACs. With no target, the latency loss is zero."""
    space = open_space(space)
    model = Supernet(space, space.image_size if image_size is None else image_size, num_classes, in_chans, dropout)
    if latency_table is not None:
        model.price(open_table(latency_table))
    model.steer(target_ms, latency_loss, latency_weight)
    return router.attach(model, seed)


REGISTRY = {
    **{f"sd_resnet{depth}": Entry(partial(cifar_resnet, depth), CIFAR_CFG) for depth in (20, 56, 110, 1202)},
    **{f"sd_resnet{depth}": Entry(partial(imagenet_resnet, depth)) for depth in (18, 34, 50, 101, 152)},
    "proxyless": Entry(proxyless),
    "proxyless_mobile": fixed(published.MOBILE),
    "proxyless_mobile_14": fixed(published.MOBILE_14),
    "proxyless_cpu": fixed(published.CPU),
    "proxyless_gpu": fixed(published.GPU),
    "proxyless_fashion": fixed(
        "stem16s1 k5e6c24s2 zero k5e6c48s2 zero zero k5e6c80s2 k5e6c80s1 head256", 10, (1, 28, 28)
    ),
}


def keywords(builder: Builder) -> list[str]:
    return list(inspect.signature(builder).parameters)


def list_models(pattern: str = "") -> list[str]:
    """The registered names that match a shell pattern such as `sd_*`, or that contain a plain word."""
    pattern = pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*"
    return [name for name in REGISTRY if fnmatch.fnmatchcase(name, pattern)]
