"""Writes a CSV table with no times, and an ONNX file for each of its rows, for timing on another device."""

import csv
import io
import os
from pathlib import Path

from zoo.errors import InputError
from zoo.latency.keys import distinct_layers
from zoo.latency.measuring import keep_scale, private_randomness
from zoo.latency.onnx_export import import_extra, own_onnx
from zoo.latency.table import VERSION
from zoo.models.layers import Layer
from zoo.models.mbconv import build_layer
from zoo.models.space import Space
from zoo.util.files import atomic_write

SHEET_NAME = "latency.csv"


def _sheet(layers: dict[str, Layer]) -> bytes:
    """Every cell starts with a letter: a spreadsheet would make a number of 3e3, and a date of 1-3."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["layer", "ms", "file", "description", "version"])
    writer.writerows([key, "", f"layers/{key}.onnx", str(layer), f"v{VERSION}"] for key, layer in layers.items())
    return text.getvalue().encode()


def _is_untouched(path: Path) -> bool:
    """Whether it is a template as we write them. Anything else may hold someone's work, in any column or form."""
    try:
        with path.open("rb") as file:
            content = file.read(16 << 20)
        header, *rows = csv.reader(io.StringIO(content.decode()))
    except (OSError, ValueError, csv.Error):
        return False
    ours = all(len(row) == 5 and row[1:3] == ["", f"layers/{row[0]}.onnx"] and row[3][-1:] == ")" for row in rows)
    return ours and ",".join(header).encode() == _sheet({}).strip() and all(row[4] == f"v{VERSION}" for row in rows)


def write_template(
    space: Space,
    image_size: int,
    in_chans: int,
    num_classes: int,
    path: str | os.PathLike[str],
    batch_size: int = 1,
    force: bool = False,
) -> tuple[Path, int]:
    """The sheet and its number of rows. `path` is the CSV file, or a folder for it; `layers/` is made beside it."""
    import_extra("onnx")
    path = Path(path).expanduser()
    if path.suffix.lower() != ".csv":
        path /= SHEET_NAME
    if os.path.exists(path) and not force and not _is_untouched(path):
        raise InputError(f"{path} exists, and may be filled in. Give another --output, or --force to replace it")
    layers = distinct_layers(space, image_size, in_chans, num_classes)
    with private_randomness():
        for key, layer in layers.items():
            model = own_onnx(keep_scale(build_layer(layer)), [batch_size, layer.in_width, layer.in_size, layer.in_size])
            assert model is not None
            atomic_write(path.parent / "layers" / f"{key}.onnx", model)
    return atomic_write(path, _sheet(layers)), len(layers)
