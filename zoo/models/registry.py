"""The registered names. Each builder takes `(num_classes, in_chans, **its own keywords)`."""

import fnmatch
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from zoo.models import published
from zoo.models.cifar_resnet import cifar_resnet
from zoo.models.from_timm import imagenet_resnet
from zoo.models.network import Network

Builder = Callable[..., nn.Module]


def _proxyless(num_classes: int = 1000, in_chans: int = 3, **options: Any) -> nn.Module:
    import importlib

    return importlib.import_module("zoo.models.supernet").proxyless(num_classes, in_chans, **options)


BUILDERS: dict[str, Builder] = {
    **{f"sd_resnet{depth}": partial(cifar_resnet, depth) for depth in (20, 56, 110, 1202)},
    **{f"sd_resnet{depth}": partial(imagenet_resnet, depth) for depth in (18, 34, 50, 101, 152)},
    "proxyless": _proxyless,
    "proxyless_mobile": partial(Network, published.MOBILE),
    "proxyless_mobile_14": partial(Network, published.MOBILE_14),
    "proxyless_cpu": partial(Network, published.CPU),
    "proxyless_gpu": partial(Network, published.GPU),
}


def keywords(builder: Builder) -> list[str]:
    if builder is _proxyless:
        import importlib

        builder = importlib.import_module("zoo.models.supernet").proxyless
    return list(inspect.signature(builder).parameters)


def list_models(pattern: str = "") -> list[str]:
    """The registered names that match a shell pattern such as `sd_*`, or that contain a plain word."""
    pattern = pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*"
    return [name for name in BUILDERS if fnmatch.fnmatchcase(name, pattern)]
