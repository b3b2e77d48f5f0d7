"""Lets a timm model take images too small for its strides, such as 28 px for a ConvNeXt."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import InputError
from zoo.util.checks import one_line

_SIDES = (32, 64, 96, 128)


def _padded(x: Tensor, side: int) -> Tensor:
    rows, columns = max(side - x.shape[-2], 0), max(side - x.shape[-1], 0)
    if rows > 0 or columns > 0:
        x = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    return x


def _pad_input(self, inputs: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
    """A forward pre-hook, in the form that TorchScript compiles: `self` is the layer."""
    return (_padded(inputs[0], self.least_side),)


def _failure(model: Any) -> Exception | None:
    try:
        with torch.no_grad():
            model.eval()(next(model.parameters()).new_zeros(1, *model.pretrained_cfg["input_size"]))
    except (RuntimeError, AssertionError, ValueError) as error:
        return error
    finally:
        model.train()
    return None


def admit_small_images(model: Any, label: str) -> None:
    """If the model fails at its `input_size`, its first convolution pads images with zeros to a size that works."""
    sides = tuple(model.pretrained_cfg["input_size"][1:])
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if pads := hasattr(first, "least_side"):  # It has been truncated since, and may need less.
        vars(first)["least_side"] = 0
    if min(sides) >= _SIDES[-1] or (error := _failure(model)) is None:
        return
    if first:
        if not pads:
            first.register_forward_pre_hook(_pad_input)
        for side in _SIDES:
            vars(first)["least_side"] = side
            if side > min(sides) and _failure(model) is None:
                return
    raise InputError(f"{label} cannot take an image_size of {sides[0]}x{sides[1]}: {one_line(error)}") from error
