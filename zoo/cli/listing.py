"""Print the models, their sizes and their pretrained weights."""

import argparse
import math
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.factory import create_model
from zoo.models.checks import show, suggest
from zoo.models.registry import list_models
from zoo.pretrained.catalog import PUBLISHED

_COLUMNS = ("model", "input", "parameters", "MACs", "top-1", "licence", "weights")
_NUMBERS = ("parameters", "MACs", "top-1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", default="", help="a word in the name, or a pattern such as 'sd_*'")


def _macs(model: Any) -> float:
    """Of one image in eval mode. An empty batch has every layer's shape, and computes nothing."""
    counts = []

    def count(layer: Any, _inputs: object, output: Tensor) -> None:
        counts.append(math.prod(output.shape[1:]) * math.prod(layer.weight.shape[1:]))

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(count)
    with torch.no_grad():
        output = model.eval()(torch.empty(0, *model.pretrained_cfg["input_size"]))
    return sum(counts) if isinstance(output, Tensor) else float(output.latency) * 1e6


def _row(name: str) -> tuple[str, ...]:
    model, published = create_model(name), PUBLISHED.get(name)
    size = "x".join(map(str, model.pretrained_cfg["input_size"]))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    weights = (f"{published.top1:.1f}%", published.license, published.origin_url) if published else ("-",) * 3
    return name, size, f"{parameters / 1e6:.2f}M", f"{_macs(model) / 1e6:,.0f}M", *weights


def run(args: argparse.Namespace) -> None:
    if not (names := list_models(args.pattern)):
        raise InputError(f"no model matches {show(args.pattern)}{suggest(args.pattern, list_models())}")
    rows = [_COLUMNS, *map(_row, names)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(_COLUMNS, row, widths, strict=True)
        print("  ".join(cell.rjust(w) if title in _NUMBERS else cell.ljust(w) for title, cell, w in cells).rstrip())
    print("\nMACs are for one image in eval mode; the supernet's are the mean over its paths.")
    print("top-1 is the publisher's ImageNet-1k accuracy. Any timm model is also a model, as timm/NAME.")
