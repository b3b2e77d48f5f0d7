"""`zoo list`: prints the models by family, with what is dynamic in each family and which have weights."""

import argparse
from collections.abc import Sequence
from typing import Any

from router import Value
from router.gate_base import named_gates
from zoo.errors import InputError
from zoo.factory import create_model
from zoo.models.layers import layers_of
from zoo.models.macs import count_macs
from zoo.models.network import Network
from zoo.models.own_names import PACKAGED
from zoo.pretrained.catalog import PUBLISHED, default_cfg, packaged_folder
from zoo.pretrained.config import CONFIG_NAME
from zoo.pretrained.sources import read_config
from zoo.registry import GROUPS, list_models
from zoo.supernets import Supernet
from zoo.util.checks import short_repr, suggest

_COLUMNS = ("model", "input", "parameters", "MACs", "top-1", "licence", "weights")
_NUMBERS = ("parameters", "MACs", "top-1")
_EARLY_EXITS = """Early exits. Dynamic: the layer at which each image leaves, in eval mode.
  They have no names. Add them to a classifier with zoo train --early-exits N, or zoo.add_early_exits."""
_NOTES = """MACs are for one image in eval mode; a range runs from the cheapest route to the costliest.
top-1 is the publisher's on ImageNet-1k or, for weights in the package, ours on Fashion-MNIST.
A model with no sizes downloads its architecture. Any timm model is also a model, as timm/NAME."""


def _macs(model: Any) -> Sequence[float]:
    """In millions: one figure, or those of the cheapest route and the costliest."""
    if isinstance(model, Supernet):
        return model.cost_range()
    size = model.pretrained_cfg["input_size"]
    if isinstance(model, Network):  # Formulas are quicker than counting.
        return [sum(layer.macs for layer in layers_of(model.architecture, size[-1], size[0], model.num_classes)) / 1e6]
    if not any(isinstance(gate, Value) for gate in named_gates(model).values()):
        return [count_macs(model, size) / 1e6]
    ends = []
    for route in reversed(model.router.sandwich(random=0)):
        with model.router.replay(route):
            ends.append(count_macs(model, size) / 1e6)
    return ends


def _sizes(name: str) -> tuple[str, str]:
    if name in PUBLISHED and PUBLISHED[name].config:  # Listing downloads nothing.
        return "-", "-"
    model = create_model(name)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return f"{parameters / 1e6:.2f}M", "-".join(f"{macs:,.{int(macs < 10)}f}M" for macs in _macs(model))


def _weights(name: str) -> tuple[str, str, str]:
    if name in PACKAGED:
        cfg = read_config(packaged_folder(name) / CONFIG_NAME).pretrained_cfg
        return f"{PACKAGED[name]:.1f}%", cfg.get("license", "-"), "in the package"
    if published := PUBLISHED.get(name):
        return f"{published.top1:.1f}%" if published.top1 else "-", published.license, published.origin_url
    return "-", "-", "none"


def _row(name: str) -> tuple[str, ...]:
    return name, "x".join(map(str, default_cfg(name)["input_size"])), *_sizes(name), *_weights(name)


def run(args: argparse.Namespace) -> None:
    if not (rows := {name: _row(name) for name in list_models(args.pattern)}):
        if args.pattern.lower().strip("*s") in ("early", "exit", "early-exit", "early_exit"):
            print(_EARLY_EXITS)
            return
        raise InputError(f"no model matches {short_repr(args.pattern)}{suggest(args.pattern, list_models())}")
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows.values(), strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = zip(_COLUMNS, row, widths, strict=True)
        return "".join(f"  {cell:{'>' if title in _NUMBERS else '<'}{width}}" for title, cell, width in cells).rstrip()

    print(line(_COLUMNS))
    for group in GROUPS:
        if lines := [line(rows[name]) for name in group.entries if name in rows]:
            print(f"\n{group.title}. Dynamic: {group.dynamic}.", *lines, sep="\n")
    if not args.pattern:
        print(f"\n{_EARLY_EXITS}")
    print(f"\n{_NOTES}")
