"""The shape of the images that a classifier of any library was built for."""

from typing import Any

from torch import nn

from zoo.errors import InputError
from zoo.util.checks import MAX_IMAGE_SIZE, check_int, short_repr


def input_size_of(model: nn.Module, image_size: Any) -> tuple[int, int, int]:
    """timm's `pretrained_cfg` does not follow the `img_size` and `in_chans` that a model was built with."""
    recorded = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    sizes = [getattr(module, "img_size", None) or getattr(module, "image_size", None) for module in model.modules()]
    sides = next(filter(None, sizes), recorded[1:]) if image_size is None else image_size
    sides = sides if isinstance(sides, list | tuple) else (sides, sides)
    if len(sides) != 2:
        raise InputError(f"image_size must be a side or (height, width), not {short_repr(image_size)}")
    height, width = (check_int("image_size", side, 1, MAX_IMAGE_SIZE) for side in sides)
    first = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), recorded[0])
    return getattr(model, "in_chans", first), height, width
