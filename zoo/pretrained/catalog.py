"""The published weights: where they are, their licence and their accuracy."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.models import published_mcunet
from zoo.models.own_names import PACKAGED
from zoo.models.published import AUTHORS_FILES, IMAGENET_MEAN, IMAGENET_STD, PROXYLESS_FILES, WEIGHTS
from zoo.models.published_ofa import SPECIALISED, SUPERNETS, Specialised
from zoo.pretrained.config import WEIGHTS_NAME
from zoo.pretrained.remote import HubFile, WebFile
from zoo.registry import REGISTRY

# The fields of a `pretrained_cfg` that describe one set of weights, and not the architecture.
SOURCE_KEYS = ("url", "hf_hub_id", "tag", "license", "origin_url", "description", "top1")


@dataclass(frozen=True)
class Published:
    """`top1` is the publisher's ImageNet-1k accuracy at `image_size`, in percent. A supernet has none.

    `config` is the file that states the architecture, where the registry does not.
    """

    file: WebFile | HubFile
    top1: float | None
    license: str = "none stated"
    origin_url: str = "https://github.com/han-cai/files"
    interpolation: str = "bilinear"
    crop_pct: float = 0.875
    image_size: int = 224
    config: WebFile | None = None

    def cfg(self) -> dict[str, Any]:
        """As timm's `pretrained_cfg`, which has no field for accuracy but the description."""
        source = {"url": self.file.url} if isinstance(self.file, WebFile) else {"hf_hub_id": self.file.repo}
        accuracy = f"Published top-1 accuracy on ImageNet-1k at {self.image_size} px: {self.top1}%"
        return {
            **source,
            "input_size": (3, self.image_size, self.image_size),
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "license": self.license,
            "origin_url": self.origin_url,
            "description": accuracy if self.top1 else "A supernet trained on ImageNet-1k",
        }


def _published(name: str, top1: float, source: str) -> Published:
    if source.startswith("timm/"):
        return Published(HubFile(source), top1, "apache-2.0", f"https://huggingface.co/{source}", "bicubic", 0.95)
    return Published(WebFile(f"{PROXYLESS_FILES}/{name}.pth", source), top1)


def _ofa_file(path: str, git_hash: str) -> WebFile:
    return WebFile(f"{AUTHORS_FILES}/ofa/{path}", f"git-sha1:{git_hash}")


def _specialised(net: Specialised) -> Published:
    folder = f"ofa_specialized/{net.folder}"
    weights, config = _ofa_file(f"{folder}/init", net.weights_hash), _ofa_file(f"{folder}/net.config", net.config_hash)
    return Published(weights, net.top1, image_size=net.image_size, config=config)


def _mcunet(net: published_mcunet.MCUNet) -> Published:
    """We know no hash of these files. They must still be plain tensors, and fit the architecture exactly."""
    file, origin = WebFile(f"{published_mcunet.FILES}/{net.file}.pth"), "https://github.com/mit-han-lab/mcunet"
    return Published(file, net.top1, "unknown", origin, image_size=net.image_size)


PUBLISHED = {
    **{name: _published(name, *facts) for name, facts in WEIGHTS.items()},
    **{name: Published(_ofa_file(f"ofa_nets/{net.file}", net.git_hash), None) for name, net in SUPERNETS.items()},
    **{name: _specialised(net) for name, net in SPECIALISED.items()},
    **{name: _mcunet(net) for name, net in published_mcunet.NETWORKS.items() if net.top1},
}


def name_for(authors_id: str) -> str | None:
    """Our name for what its authors call `pixel1_lat@20ms_top1@71.4_finetune@25`, or by another file's name."""
    theirs = {net.folder: name for name, net in SPECIALISED.items()}
    theirs |= {net.file: name for name, net in SUPERNETS.items()}
    theirs |= {net.file: name for name, net in published_mcunet.NETWORKS.items()}
    return theirs.get(authors_id.replace("@", "-"))


def packaged_folder(name: str) -> Path:
    """The saved model of a name in `PACKAGED`."""
    return Path(__file__).with_name("packaged") / name


def packaged_weights(name: str) -> Path | None:
    """The folder that `--pretrained` opens for a name, if it is in the package. timm knows our names too."""
    return packaged_folder(own) if (own := name.removeprefix("timm/")) in PACKAGED else None


def own_cfg(name: str) -> dict[str, Any]:
    """What a registered name adds to the `pretrained_cfg` that its builder gives."""
    return (PUBLISHED[name].cfg() if name in PUBLISHED else {}) | REGISTRY[name].cfg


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
