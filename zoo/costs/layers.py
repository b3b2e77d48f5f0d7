"""The names under which a table holds the times of MBConv layers, such as `block-112x112x16-k5e3c32s2`.

A name is also a file name, and stays text in a spreadsheet.
"""

import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Annotated, get_args

from zoo.costs.setups import Setup
from zoo.costs.table import CostTable
from zoo.errors import InputError
from zoo.models.architecture import Activation
from zoo.models.layers import Layer
from zoo.util.schema import Float, within

_KEY = re.compile(
    r"(stem|head)-\d+x\d+x\d+-k\d+c\d+s\d+|classifier-\d+x\d+x\d+-c\d+"
    r"|block-\d+x\d+x\d+-(k\d+e\d+(\.\d+)?|[\w-]+_)c\d+s\d+(m\d+)?n?" + f"(-({'|'.join(get_args(Activation))}))?(-se)?",
    re.ASCII,
)
Ms = Annotated[Float, within(0, 1e9)]


def key_of(layer: Layer) -> str:
    """Layers that compute the same have the same name, however their blocks were spelled."""
    what = f"c{layer.width}" if layer.kind == "classifier" else f"k{layer.kernel}c{layer.width}s{layer.stride}"
    if block := layer.block:
        plain = replace(block, mid=None, residual=block.residual or not block.keeps_shape(layer.in_width))
        usual = plain.mid_width(layer.in_width) == block.mid_width(layer.in_width)
        what = str(plain if usual else replace(plain, mid=block.mid)).lower()
    return f"{layer.kind}-{layer.in_size}x{layer.in_size}x{layer.in_width}-{what}"


def is_key(text: object) -> bool:
    return isinstance(text, str) and len(text) < 100 and bool(_KEY.fullmatch(text))


def layer_times(table: CostTable, layers: Iterable[Layer], flags: str) -> tuple[dict[Layer, float], str]:
    """Each layer's ms, and a note if one is an estimate. `flags` are those of `zoo profile` that would measure them."""
    times, note = {}, ""
    for layer in layers:
        key = key_of(layer)
        alike = (other for other in table.layers if other.rpartition("c")[0] == key.rpartition("c")[0])
        if key in table.layers:
            times[layer] = table.layers[key]
        elif table.origin == "authors" and layer.kind == "classifier" and (other := next(alike, None)):
            ms, classes = table.layers[other], int(other.rpartition("c")[2])  # Nobody else can time their phone.
            times[layer] = ms * layer.width / classes
            note = f"the table's classifier ({ms:.3g} ms for {classes:,} classes) is scaled to "
            note += f"{times[layer]:.3g} ms for {layer.width:,}"
        else:
            raise _missing(table, layer, flags)
    return times, note


def _missing(table: CostTable, layer: Layer, flags: str) -> InputError:
    problem = f"it has no entry for {layer}."
    images = sorted({int(stem[1]) for key in table.layers if (stem := re.match(r"stem-(\d{1,9})x", key))})
    if layer.kind == "stem" and images and layer.in_size not in images:
        problem += f" It was made for another resolution: images of {' or '.join(map(str, images))} px."
    if table.origin == "csv":
        problem += f" Its row would be named {key_of(layer)}."
        flags += " --template"
    elif table.setup:
        usual = asdict(Setup()) | {"batch_size": 1 if table.setup.device == "cpu" else None}
        changed = {key: value for key, value in asdict(table.setup).items() if value != usual[key]}
        flags += "".join(f" --{key.replace('_', '-')} {value}" for key, value in changed.items())
    return InputError(f"{problem} Measure one for this space with: zoo profile {flags}")
