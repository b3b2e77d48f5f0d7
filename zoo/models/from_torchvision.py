"""torchvision's classifiers, with what timm's models carry, so that a network cut from one can be saved and opened."""

from typing import Any

import torchvision.models
from torch import nn

from zoo.errors import InputError
from zoo.models.published import IMAGENET_MEAN, IMAGENET_STD
from zoo.util.checks import one_line, parameter_count

PREFIX = "torchvision/"
_MAX_FEATURES = 4096  # The widest input of any of their classifiers.


def torchvision_names(like: nn.Module | None = None) -> list[str]:
    """The architectures' names in a config, or only those of the family that the model `like` belongs to."""
    names = torchvision.models.list_models(torchvision.models)
    family = {name: torchvision.models.get_model_builder(name).__module__ for name in names}
    return [PREFIX + name for name in names if like is None or family[name] == type(like).__module__]


def add_timm_attributes(model: Any) -> None:
    """Gives the model `num_classes`, `in_chans` and a `pretrained_cfg` with torchvision's usual preprocessing."""
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    model.in_chans, side = first.in_channels if first else 3, getattr(model, "image_size", 224)
    model.pretrained_cfg = {"input_size": (model.in_chans, side, side), "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    model.pretrained_cfg |= {"interpolation": "bilinear", "crop_pct": 0.875}
    model.num_classes = getattr(model, "num_classes", 0)  # A SqueezeNet's classifier is a convolution.
    if linears:
        model.pretrained_cfg["classifier"], classifier = linears.popitem()
        model.num_classes = classifier.out_features


def torchvision_model(name: str, num_classes: int = 1000, in_chans: int = 3, image_size: Any = None) -> nn.Module:
    """With fresh weights. Only a ViT depends on `image_size`."""
    if in_chans != 3:
        raise InputError(f"{name} takes 3 channels, not {in_chans}")
    parameter_count(f"num_classes={num_classes}", num_classes * _MAX_FEATURES)
    options = {"image_size": image_size} if image_size and name.startswith(PREFIX + "vit") else {}
    try:
        model = torchvision.models.get_model(name.removeprefix(PREFIX), num_classes=num_classes, **options)
    except (AssertionError, TypeError) as error:
        raise InputError(
            f"torchvision could not create {name} at image_size {image_size}: {one_line(error)}"
        ) from error
    add_timm_attributes(model)
    return model
