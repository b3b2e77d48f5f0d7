"""The registered names, as plain data. It imports neither torch nor timm, so timm can read it while it loads."""

import fnmatch
from typing import NamedTuple

from zoo.models import own_names, published
from zoo.models.entry import CIFAR, NETWORK_BUILDER, Entry, fixed

NETWORK = "mbconv_network"  # What a config calls any fixed MBConv network.

# What a saved config may name, and lists leave out: a class's `registered_as`. Its `options()` give the keywords.
FAMILIES = {
    NETWORK: Entry(NETWORK_BUILDER),
    "convnet": Entry("zoo.models.convnet:ConvNet"),
    "convnet_supernet": Entry("zoo.supernets.convnet:convnet_supernet"),
    **own_names.SAVED_AS,
}


class Group(NamedTuple):
    """A family of models as `zoo list` shows it. `dynamic` says what changes from one forward to the next."""

    title: str
    dynamic: str
    entries: dict[str, Entry]


GROUPS = [
    Group(
        "Stochastic depth",
        "which residual blocks run, in each training step",
        {f"sd_resnet{n}": Entry("zoo.models.cifar_resnet:cifar_resnet", (n,), CIFAR) for n in (20, 56, 110, 1202)}
        | {f"sd_resnet{n}": Entry("zoo.models.from_timm:imagenet_resnet", (n,)) for n in (18, 34, 50, 101, 152)},
    ),
    Group(
        "ProxylessNAS supernet",
        "each layer's kernel size and expansion ratio, or no layer",
        {"proxyless": Entry("zoo.supernets.shared:proxyless")},
    ),
    Group("Slimmable networks", "the width of all layers together", own_names.SLIMMABLE),
    Group("Trained on Fashion-MNIST", "in the supernet, each stage's width and depth", own_names.FASHION),
    Group(
        "ProxylessNAS networks",
        "nothing; a search found them",
        {
            "proxyless_mobile": fixed(published.MOBILE),
            "proxyless_mobile_14": fixed(published.MOBILE_14),
            "proxyless_cpu": fixed(published.CPU),
            "proxyless_gpu": fixed(published.GPU),
        },
    ),
]
REGISTRY = {name: entry for group in GROUPS for name, entry in group.entries.items()}


def list_models(pattern: str = "", pretrained: bool = False) -> list[str]:
    """The registered names that match a shell pattern such as `sd_*`, or that contain a plain word.

    With `pretrained`, only those for which `create_model(name, pretrained=True)` has weights.
    """
    pattern = pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*"
    names = [name for name in REGISTRY if fnmatch.fnmatchcase(name, pattern)]
    return [name for name in names if name in published.WEIGHTS or name in own_names.PACKAGED] if pretrained else names
