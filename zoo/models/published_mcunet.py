"""Published facts: the ImageNet networks of MCUNet (Lin, Chen, Lin, Cohn, Gan and Han, 2020), and its baselines."""

from typing import NamedTuple

FILES = "https://hanlab18.mit.edu/projects/tinyml/mcunet/release"


class MCUNet(NamedTuple):
    """`file` is the stem of the authors' files. `top1` is None where they publish no weights for it."""

    file: str
    top1: float | None
    image_size: int
    architecture: str
    bn_eps: float = 1e-5
    dropout: float = 0.0


NETWORKS = {
    "mcunet_in0": MCUNet(
        "mcunet-10fps_imagenet",
        41.5,
        48,
        "stem24s2 k3e1c16 k5e4c16s2 k3e3c16 k3e4c16 k7e5c24s2 k5e4c24 k5e5c24 k7e5c48s2 k5e4c48 k3e5c56 k5e4c56 "
        "k3e5c56 k3e6c112s2 k5e4c112 k3e6c192 head0",
    ),
    "mcunet_in1": MCUNet(
        "mcunet-5fps_imagenet",
        51.5,
        96,
        "stem16s2 k3e1c8 k3e4c16s2 k3e3c16 k7e3c24s2 k3e5c24 k3e5c40s2 k7e4c40 k5e4c48 k3e3c48 k3e4c48 k7e5c96s2 "
        "k5e4c96 k5e4c96 k3e6c160 head0",
    ),
    "mcunet_in2": MCUNet(
        "mcunet-256kb-1mb_imagenet",
        60.9,
        160,
        "stem16s2 k3e1c8 k5e3c16s2 k7e6c16 k3e5c16 k5e5c16 k3e5c24s2 k7e6c24 k5e6c24 k7e4c40s2 k5e5c40 k3e5c48 "
        "k5e5c48 k3e4c48 k5e6c96s2 k5e4c96 k5e3c96 k3e4c96 k5e5c160 head0",
    ),
    "mcunet_in3": MCUNet(
        "mcunet-320kb-1mb_imagenet",
        62.2,
        176,
        "stem16s2 k3e1c8 k7e3c16s2 k3e5c16 k7e5c16 k5e4c16 k5e5c24s2 k5e5c24 k5e5c24 k3e5c40s2 k7e6c40 k5e4c40 "
        "k5e5c48 k7e5c48 k3e5c48 k3e6c96s2 k7e5c96 k3e4c96 k7e5c160 head0",
    ),
    "mcunet_in4": MCUNet(
        "mcunet-512kb-2mb_imagenet",
        68.4,
        160,
        "stem32s2 k3e1c16 k7e3c24s2 k3e5c24 k5e4c24 k7e5c40s2 k3e4c40 k7e4c40 k7e3c80s2 k3e3c80 k7e3c80 k3e4c96 "
        "k5e3c96 k5e3c96 k7e4c192s2 k7e3c192 k5e3c192 k5e4c320 head0",
    ),
    "mcunet_mbv2_w035": MCUNet(
        "mbv2-w0.35-r144_imagenet",
        49.7,
        144,
        "stem16s2 k3e1c8 k3e6c8s2 k3e6c8 k3e6c16s2 k3e6c16 k3e6c16 k3e6c24s2 k3e6c24 k3e6c24 k3e6c24 k3e6c32 k3e6c32 "
        "k3e6c32 k3e6c56s2 k3e6c56 k3e6c56 k3e6c112 head448",
        bn_eps=1e-3,
        dropout=0.2,
    ),
    "mcunet_proxyless_w03": MCUNet(
        "proxyless-w0.3-r176_imagenet",
        57.0,
        176,
        "stem16s2 k3e1c8 k5e3c16s2 k3e3c16 zero zero k7e3c16s2 k3e3c16 k5e3c16 k5e3c16 k7e6c24s2 k5e3c24 k5e3c24 "
        "k5e3c24 k5e6c32 k5e3c32 k5e3c32 k5e3c32 k7e6c64s2 k7e6c64 k7e3c64 k7e3c64 k7e6c96 head384",
        bn_eps=1e-3,
    ),
    "mcunet_256kb_int4": MCUNet(
        "mcunet-256kb-1mb-int4_imagenet",
        None,
        160,
        "stem32s2 k3e1c16 k7e3c24s2 k3e6c24 k5e5c24 k7e3c24 k7e5c40s2 k5e3c40 k7e4c40 k3e5c72s2 k7e4c72 k5e6c88 "
        "k5e4c88 k7e3c88 k3e5c176s2 k5e4c176 k5e4c288 head0",
    ),
    "mcunet_320kb_int4": MCUNet(
        "mcunet-320kb-1mb-int4_imagenet",
        None,
        176,
        "stem32s2 k3e1c16 k7e3c24s2 k5e6c24 k5e6c24 k7e4c40s2 k3e4c40 k7e4c40 k5e4c40 k7e4c72s2 k7e6c72 k5e4c72 "
        "k5e3c88 k5e3c88 k7e4c88 k3e5c176s2 k3e3c176 k7e4c288 head0",
    ),
    "mcunet_512kb_int4": MCUNet(
        "mcunet-512kb-2mb-int4_imagenet",
        None,
        192,
        "stem48s2 k3e1c24 k7e3c40s2 k3e5c40 k3e5c40 k3e5c40 k5e6c64s2 k7e4c64 k5e5c64 k7e5c120s2 k7e4c120 k3e4c120 "
        "k5e4c144 k3e4c144 k7e3c144 k3e5c288s2 k7e3c288 k5e4c480 head0",
    ),
    "mcunet_mbv2_w03": MCUNet(
        "mbv2-w0.3-r80_imagenet",
        None,
        80,
        "stem16s2 k3e1c8 k3e6c8s2 k3e6c8 k3e6c16s2 k3e6c16 k3e6c16 k3e6c24s2 k3e6c24 k3e6c24 k3e6c24 k3e6c32 k3e6c32 "
        "k3e6c32 k3e6c48s2 k3e6c48 k3e6c48 k3e6c96 head384",
        bn_eps=1e-3,
        dropout=0.2,
    ),
    "mcunet_proxyless_w025": MCUNet(
        "proxyless-w0.25-r112_imagenet",
        None,
        112,
        "stem8s2 k3e1c8n k5e3c8s2 k3e3c8 zero zero k7e3c16s2 k3e3c16 k5e3c16 k5e3c16 k7e6c24s2 k5e3c24 k5e3c24 "
        "k5e3c24 k5e6c24n k5e3c24 k5e3c24 k5e3c24 k7e6c48s2 k7e6c48 k7e3c48 k7e3c48 k7e6c80 head320",
        bn_eps=1e-3,
    ),
}
