"""The registered names, as plain data. It imports neither torch nor timm, so timm can read it while it loads."""

import fnmatch
from dataclasses import dataclass, field
from typing import Any

from zoo.models import published

NETWORK = "mbconv_network"  # What a config calls any fixed MBConv network.
_NETWORK, _CIFAR_RESNET = "zoo.models.network:Network", "zoo.models.cifar_resnet:cifar_resnet"
CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR_STD = (0.2470, 0.2435, 0.2616)
_CIFAR = {"num_classes": 10, "input_size": (3, 32, 32), "mean": CIFAR_MEAN, "std": CIFAR_STD, "crop_pct": 1.0}


@dataclass(frozen=True)
class Entry:
    """A model: its builder as "module:name", that builder's first arguments, and what it adds to `pretrained_cfg`.

    The builder then takes `num_classes`, `in_chans` and its own options by keyword.
    """

    builder: str
    args: tuple[Any, ...] = ()
    cfg: dict[str, Any] = field(default_factory=dict)


def fixed(architecture: str, num_classes: int = 1000, input_size: tuple[int, int, int] = (3, 224, 224)) -> Entry:
    """A fixed MBConv network, from the text form of its architecture."""
    return Entry(_NETWORK, (architecture,), {"num_classes": num_classes, "input_size": input_size})


# What a saved config may name, and lists leave out: a class's `registered_as`. Its `options()` give the keywords.
FAMILIES = {
    NETWORK: Entry(_NETWORK),
    "convnet": Entry("zoo.models.convnet:ConvNet"),
    "convnet_supernet": Entry("zoo.supernets.convnet:convnet_supernet"),
}
REGISTRY = {
    **{f"sd_resnet{depth}": Entry(_CIFAR_RESNET, (depth,), _CIFAR) for depth in (20, 56, 110, 1202)},
    **{
        f"sd_resnet{depth}": Entry("zoo.models.from_timm:imagenet_resnet", (depth,)) for depth in (18, 34, 50, 101, 152)
    },
    "proxyless": Entry("zoo.supernets.shared:proxyless"),
    "proxyless_mobile": fixed(published.MOBILE),
    "proxyless_mobile_14": fixed(published.MOBILE_14),
    "proxyless_cpu": fixed(published.CPU),
    "proxyless_gpu": fixed(published.GPU),
    "proxyless_fashion": fixed(
        "stem16s1 k5e6c24s2 zero k5e6c48s2 zero zero k5e6c80s2 k5e6c80s1 head256", 10, (1, 28, 28)
    ),
}


def list_models(pattern: str = "", pretrained: bool = False) -> list[str]:
    """The registered names that match a shell pattern such as `sd_*`, or that contain a plain word.

    With `pretrained`, only those for which `create_model(name, pretrained=True)` has weights.
    """
    pattern = pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*"
    names = [name for name in REGISTRY if fnmatch.fnmatchcase(name, pattern)]
    return [name for name in names if name in published.WEIGHTS] if pretrained else names
