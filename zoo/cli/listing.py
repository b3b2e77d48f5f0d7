"""`zoo list`: prints the models."""

import argparse
from typing import Any

from zoo.errors import InputError
from zoo.factory import create_model
from zoo.models.macs import count_macs
from zoo.pretrained.catalog import PUBLISHED
from zoo.registry import list_models
from zoo.supernets import Supernet
from zoo.util.checks import short_repr, suggest

_COLUMNS = ("model", "input", "parameters", "MACs", "top-1", "licence", "weights")
_NUMBERS = ("parameters", "MACs", "top-1")


def _millions(model: Any) -> str:
    if isinstance(model, Supernet):
        return "{:,.0f}M-{:,.0f}M".format(*model.cost_range())
    return f"{count_macs(model, model.pretrained_cfg['input_size']) / 1e6:,.0f}M"


def _row(name: str) -> tuple[str, ...]:
    model, published = create_model(name), PUBLISHED.get(name)
    size = "x".join(map(str, model.pretrained_cfg["input_size"]))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    weights = (f"{published.top1:.1f}%", published.license, published.origin_url) if published else ("-",) * 3
    return name, size, f"{parameters / 1e6:.2f}M", _millions(model), *weights


def run(args: argparse.Namespace) -> None:
    if not (names := list_models(args.pattern)):
        raise InputError(f"no model matches {short_repr(args.pattern)}{suggest(args.pattern, list_models())}")
    rows = [_COLUMNS, *map(_row, names)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(_COLUMNS, row, widths, strict=True)
        print("  ".join(cell.rjust(w) if title in _NUMBERS else cell.ljust(w) for title, cell, w in cells).rstrip())
    print("\nMACs are for one image in eval mode; the supernet's run from its cheapest route to its costliest.")
    print("top-1 is the publisher's ImageNet-1k accuracy. Any timm model is also a model, as timm/NAME.")
