"""The published weights: where they are, their licence and their accuracy."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.models.own_names import PACKAGED
from zoo.models.published import IMAGENET_MEAN, IMAGENET_STD, PROXYLESS_FILES, WEIGHTS
from zoo.pretrained.config import WEIGHTS_NAME
from zoo.pretrained.remote import HubFile, WebFile
from zoo.registry import REGISTRY

# The fields of a `pretrained_cfg` that describe one set of weights, and not the architecture.
SOURCE_KEYS = ("url", "hf_hub_id", "tag", "license", "origin_url", "description", "top1")


@dataclass(frozen=True)
class Published:
    """`top1` is the publisher's ImageNet-1k accuracy at 224 px, in percent."""

    file: WebFile | HubFile
    top1: float
    license: str
    origin_url: str
    interpolation: str
    crop_pct: float

    def cfg(self) -> dict[str, Any]:
        """As timm's `pretrained_cfg`, which has no field for accuracy but the description."""
        source = {"url": self.file.url} if isinstance(self.file, WebFile) else {"hf_hub_id": self.file.repo}
        return {
            **source,
            "input_size": (3, 224, 224),
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "license": self.license,
            "origin_url": self.origin_url,
            "description": f"Published top-1 accuracy on ImageNet-1k at 224 px: {self.top1}%",
        }


def _published(name: str, top1: float, source: str) -> Published:
    if source.startswith("timm/"):
        return Published(HubFile(source), top1, "apache-2.0", f"https://huggingface.co/{source}", "bicubic", 0.95)
    file = WebFile(f"{PROXYLESS_FILES}/{name}.pth", source)
    return Published(file, top1, "none stated", "https://github.com/han-cai/files", "bilinear", 0.875)


PUBLISHED = {name: _published(name, *facts) for name, facts in WEIGHTS.items()}


def packaged_folder(name: str) -> Path:
    """The saved model of a name in `PACKAGED`."""
    return Path(__file__).with_name("packaged") / name


def own_cfg(name: str) -> dict[str, Any]:
    """What a registered name adds to the `pretrained_cfg` that its builder gives."""
    return REGISTRY[name].cfg | (PUBLISHED[name].cfg() if name in PUBLISHED else {})


def default_cfg(name: str) -> dict[str, Any]:
    """For timm's registry, which wants it before any model is built."""
    file = {"file": str(packaged_folder(name) / WEIGHTS_NAME)} if name in PACKAGED else {}
    return {"input_size": (3, 224, 224), "interpolation": "bilinear", "num_classes": 1000} | own_cfg(name) | file


def imagenet_labels(name: str, num_classes: int) -> list[str] | None:
    """ImageNet's class names, if `name` is that of published weights with one of its sets of classes."""
    from timm.data import ImageNetInfo, infer_imagenet_subset  # timm imports this module as it loads.

    published = name in PUBLISHED or re.match("(hf.hub:)?timm/", name)
    subset = infer_imagenet_subset({"num_classes": num_classes}) if published else None
    return list(ImageNetInfo(subset).label_descriptions()) if subset else None
