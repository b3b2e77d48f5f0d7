"""Published facts: the supernets and specialised networks of Once-for-All (Cai, Gan, Wang, Zhang and Han, 2020)."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_STRIDES = (2, 2, 2, 1, 2)
_MBV3_STAGES = ("-relu", "-relu-se", "-hswish", "-hswish-se", "-hswish-se")


def _stages(widths: Sequence[int], suffixes: Sequence[str]) -> str:
    stages = zip(widths, _STRIDES, suffixes, strict=True)
    return " ".join(f"k7e6c{width}s{s}{suffix}" for width, stride, suffix in stages for s in (stride, 1, 1, 1))


def _mbv3(stem: int, widths: Sequence[int], head: int, mix: int) -> str:
    return f"stem{stem}s2-hswish k3e1c{stem}-relu {_stages(widths, _MBV3_STAGES)} head{head}-hswish mix{mix}-hswish"


MBV3_W10 = _mbv3(16, (24, 40, 80, 112, 160), 960, 1280)
MBV3_W12 = _mbv3(24, (32, 48, 96, 136, 192), 1152, 1536)
PROXYLESS_W13 = f"stem40s2 k3e1c24 {_stages((32, 56, 104, 128, 248), [''] * 5)} k7e6c416 head1664"


class PublishedSupernet(NamedTuple):
    """Its largest network, BatchNorm's eps, and the name and git hash of the authors' weight file."""

    architecture: str
    bn_eps: float
    file: str
    git_hash: str


SUPERNETS = {
    "ofa_mbv3_w10": PublishedSupernet(
        MBV3_W10, 1e-5, "ofa_mbv3_d234_e346_k357_w1.0", "55d835981d8acd1053657a951b18887a724ddcbf"
    ),
    "ofa_mbv3_w12": PublishedSupernet(
        MBV3_W12, 1e-5, "ofa_mbv3_d234_e346_k357_w1.2", "d75a3613bae216091f61fc4b7df77d49cc82ed32"
    ),
    "ofa_proxyless_w13": PublishedSupernet(
        PROXYLESS_W13, 1e-3, "ofa_proxyless_d234_e346_k357_w1.3", "c97035a7a6fe611508f3bb35ffac0ef77262f5e0"
    ),
}


class Specialised(NamedTuple):
    """A network for one device: the authors' folder, and the git hashes of its weights and of its architecture."""

    folder: str
    top1: float
    image_size: int
    weights_hash: str
    config_hash: str


def _specialised() -> dict[str, Specialised]:
    """`pixel1_lat-20ms_top1-71.4_finetune-25` is named `ofa_pixel1_20ms`."""
    networks = {}
    for line in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()[1:]:
        folder, size, weights, config = line.split()
        device, cost, top1 = re.findall(r"(.+?)(?:_lat|_gpu\d+)?-(\d+(?:ms|M))_top1-([\d.]+)_", folder)[0]
        name = f"ofa_{device}_{cost}".lower().replace("-", "_")
        networks[name] = Specialised(folder, float(top1), int(size), weights, config)
    return networks


SPECIALISED = _specialised()
