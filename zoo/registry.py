"""The registered names, as plain data. It imports neither torch nor timm, so timm can read it while it loads."""

import fnmatch
from typing import Any, NamedTuple

from zoo.models import own_names, published, published_mcunet, published_ofa
from zoo.models.entry import CIFAR, NETWORK_BUILDER, Entry, fixed

NETWORK = "mbconv_network"  # What a config calls any fixed MBConv network.
_ONCE_FOR_ALL = "zoo.supernets.once_for_all:once_for_all"

# What a saved config may name, and lists leave out: a class's `registered_as`. Its `options()` give the keywords.
FAMILIES = {
    NETWORK: Entry(NETWORK_BUILDER),
    "convnet": Entry("zoo.models.convnet:ConvNet"),
    "convnet_supernet": Entry("zoo.supernets.convnet:convnet_supernet"),
    "once_for_all": Entry(_ONCE_FOR_ALL),
    **own_names.SAVED_AS,
}


class Group(NamedTuple):
    """A family of models as `zoo list` shows it. `dynamic` says what changes from one forward to the next."""

    title: str
    dynamic: str
    entries: dict[str, Entry]


def _imagenet(side: int) -> dict[str, Any]:
    return {"num_classes": 1000, "input_size": (3, side, side)}


def _mcunet(net: published_mcunet.MCUNet) -> Entry:
    cfg = _imagenet(net.image_size) | {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    return Entry(NETWORK_BUILDER, (net.architecture,), cfg, {"bn_eps": net.bn_eps, "dropout": net.dropout})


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
    Group(
        "Once-for-All supernets",
        "each block's kernel size and expansion ratio, and each stage's depth",
        {
            name: Entry(_ONCE_FOR_ALL, (net.architecture,), options={"bn_eps": net.bn_eps})
            for name, net in published_ofa.SUPERNETS.items()
        },
    ),
    Group("Slimmable networks", "the width of all layers together", own_names.SLIMMABLE),
    Group("Trained on Fashion-MNIST", "in the supernet, each stage's width and depth", own_names.FASHION),
    Group(
        "ProxylessNAS networks",
        "nothing",
        {
            "proxyless_mobile": fixed(published.MOBILE),
            "proxyless_mobile_14": fixed(published.MOBILE_14),
            "proxyless_cpu": fixed(published.CPU),
            "proxyless_gpu": fixed(published.GPU),
        },
    ),
    Group("MCUNet networks", "nothing", {name: _mcunet(net) for name, net in published_mcunet.NETWORKS.items()}),
    Group(
        "Once-for-All specialised networks",
        "nothing",
        # Their architectures are downloaded.
        {
            name: Entry(NETWORK_BUILDER, (), _imagenet(net.image_size))
            for name, net in published_ofa.SPECIALISED.items()
        },
    ),
]
REGISTRY = {name: entry for group in GROUPS for name, entry in group.entries.items()}
_WITH_WEIGHTS = {
    *published.WEIGHTS,
    *published_ofa.SUPERNETS,
    *published_ofa.SPECIALISED,
    *(name for name, net in published_mcunet.NETWORKS.items() if net.top1),
    *own_names.PACKAGED,
}


def list_models(pattern: str = "", pretrained: bool = False) -> list[str]:
    """The registered names that match a shell pattern such as `sd_*`, or that contain a plain word.

    With `pretrained`, only those for which `create_model(name, pretrained=True)` has weights.
    """
    pattern = pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*"
    names = [name for name in REGISTRY if fnmatch.fnmatchcase(name, pattern)]
    return [name for name in names if name in _WITH_WEIGHTS] if pretrained else names
