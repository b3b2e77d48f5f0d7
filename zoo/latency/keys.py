"""The names of a table's entries, such as `block-112x112x16-k5e3c32s2`.

A name is also a file name, and starts with a word, so that a spreadsheet keeps it as text.
"""

import re
from dataclasses import replace

from zoo.models.layers import Layer
from zoo.models.space import Space

_KEY = re.compile(
    r"(stem|head)-\d+x\d+x\d+-k\d+c\d+s\d+|block-\d+x\d+x\d+-k\d+e\d+(\.\d+)?c\d+s\d+(m\d+)?n?"
    r"|classifier-\d+x\d+x\d+-c\d+",
    re.ASCII,
)


def key_of(layer: Layer) -> str:
    """Layers that compute the same have the same name, however their blocks were spelled."""
    what = f"c{layer.width}" if layer.kind == "classifier" else f"k{layer.kernel}c{layer.width}s{layer.stride}"
    if block := layer.block:
        plain = replace(block, mid=None, residual=block.residual or not block.keeps_shape(layer.in_width))
        usual = plain.mid_width(layer.in_width) == block.mid_width(layer.in_width)
        what = str(plain if usual else replace(plain, mid=block.mid))
    return f"{layer.kind}-{layer.in_size}x{layer.in_size}x{layer.in_width}-{what}"


def is_key(text: object) -> bool:
    return isinstance(text, str) and len(text) < 100 and bool(_KEY.fullmatch(text))


def input_side(key: str) -> int:
    return int(key.split("-")[1].partition("x")[0])


def places(space: Space, image_size: int, in_chans: int, num_classes: int) -> list[list[Layer]]:
    """For each place of a network, in running order, the layers that can stand there."""
    fixed, rows = space.layers(image_size, in_chans, num_classes)
    start = 2 if space.first else 1
    alone = [[layer] for layer in fixed]
    return alone[:start] + [[layer for layer in row if layer] for row in rows] + alone[start:]


def distinct_layers(space: Space, image_size: int, in_chans: int, num_classes: int) -> dict[str, Layer]:
    """By name, each at the first place where it can stand."""
    layers: dict[str, Layer] = {}
    for row in places(space, image_size, in_chans, num_classes):
        for layer in row:
            layers.setdefault(key_of(layer), layer)
    return layers
