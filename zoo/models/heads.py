"""A classifier's last layers, and how a fresh one starts."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_QUIET = 0.01  # A logit's size, for features of size 1. Not zero, so that the first step has gradients for all layers.


def classifiers_of(model: Any) -> list[Any]:
    """The layers that give the logits, of a model or of a supernet around one. A distilled transformer has two."""
    names, modules = model.pretrained_cfg.get("classifier") or (), dict(model.named_modules())
    found = [modules.get(name, modules.get(f"model.{name}")) for name in ([names] if isinstance(names, str) else names)]
    return [layer for layer in found if isinstance(layer, nn.Linear | nn.Conv2d)]


def _gain(layer: Any) -> Tensor:
    return layer.weight.float().square().mean().sqrt() * math.sqrt(layer.weight[0].numel())


@torch.no_grad()
def start_at_chance(model: Any) -> None:
    """Shrinks a fresh classifier. Over trained features its usual size gives confident, wrong answers."""
    for layer in classifiers_of(model):
        layer.weight.mul_(_QUIET / _gain(layer).clamp(min=_QUIET))
        if layer.bias is not None:
            layer.bias.zero_()


@torch.no_grad()
def calm_head(model: Any) -> None:
    """The same, but only for one that amplifies its input, as MobileNet's and EfficientNet's do with few classes."""
    if any(not layer.weight.is_meta and _gain(layer) > 1 for layer in classifiers_of(model)):
        start_at_chance(model)
