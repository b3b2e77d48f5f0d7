"""Published facts: ImageNet's statistics, and the four networks of ProxylessNAS (Cai, Zhu and Han, 2019)."""

from collections.abc import Sequence

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
AUTHORS_FILES = "https://raw.githubusercontent.com/han-cai/files/a7c9bcd525e17404968bc55aa43772bf7e51909e"
PROXYLESS_FILES = f"{AUTHORS_FILES}/proxylessnas"

MOBILE = """
    stem32s2 k3e1c16
    k5e3c32s2 k3e3c32 zero zero
    k7e3c40s2 k3e3c40 k5e3c40 k5e3c40
    k7e6c80s2 k5e3c80 k5e3c80 k5e3c80
    k5e6c96 k5e3c96 k5e3c96 k5e3c96
    k7e6c192s2 k7e6c192 k7e3c192 k7e3c192
    k7e6c320 head1280
"""
MOBILE_14 = """
    stem48s2 k3e1c24
    k5e3c40s2 k3e3c40 zero zero
    k7e3c56s2 k3e3c56 k5e3c56 k5e3c56
    k7e6c112s2 k5e3c112 k5e3c112 k5e3c112
    k5e6c136 k5e3c136 k5e3c136 k5e3c136
    k7e6c256s2 k7e6c256 k7e3c256 k7e3c256
    k7e6c448 head1792
"""
CPU = """
    stem40s2 k3e1c24
    k3e6c32s2 k3e3c32 k3e3c32 k3e3c32
    k3e6c48s2 k3e3c48 k3e3c48 k5e3c48
    k3e6c88s2 zero zero k3e3c88
    k5e6c104 k3e3c104 k3e3c104 k3e3c104
    k5e6c216s2 k5e3c216 k5e3c216 k3e3c216
    k5e6c360 head1432
"""
GPU = """
    stem40s2 k3e1c24
    k5e3c32s2 zero zero zero
    k7e3c56s2 zero zero k3e3c56
    k7e6c112s2 zero zero k5e3c112
    k5e6c128 zero k3e3c128 k5e3c128
    k7e6c256s2 k7e6c256 k7e6c256 k5e6c256
    k7e6c432 head1728
"""

# The publisher's top-1 accuracy, and timm's repository or the git hash of the authors' file.
WEIGHTS = {
    "sd_resnet18": (71.49, "timm/resnet18.a1_in1k"),
    "sd_resnet34": (76.42, "timm/resnet34.a1_in1k"),
    "sd_resnet50": (80.38, "timm/resnet50.a1_in1k"),
    "sd_resnet101": (81.5, "timm/resnet101.a1_in1k"),
    "sd_resnet152": (81.97, "timm/resnet152.a1_in1k"),
    "proxyless_mobile": (74.6, "git-sha1:1d3c5de6f8c075aa17544e6479df613d442fc5ae"),
    "proxyless_mobile_14": (76.7, "git-sha1:a9a897527f5878f68468ab02d2f0a00fe72bbdab"),
    "proxyless_cpu": (75.3, "git-sha1:373f6da51d0a4dccecc6f44eb9eb5b562e18e3b9"),
    "proxyless_gpu": (75.1, "git-sha1:4783a278b25364291d8117a06c442cffbbd8b5a4"),
}


def per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """A mean or deviation for another number of channels, to match how timm adapts the first convolution."""
    if channels == 1:
        return (sum(values) / len(values),)
    return tuple(values[index % len(values)] for index in range(channels))
