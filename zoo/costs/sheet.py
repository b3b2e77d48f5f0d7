"""The CSV latency table: its empty template, and reading it back as a spreadsheet in any country saved it."""

import csv
import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from zoo.costs.layers import Ms, is_key, key_of
from zoo.costs.measuring import keep_scale, private_randomness
from zoo.costs.onnx_export import onnx_bytes
from zoo.costs.table import CostTable
from zoo.errors import InputError
from zoo.models.layers import Layer
from zoo.models.mbconv import build_layer
from zoo.util.checks import short_repr
from zoo.util.files import atomic_write
from zoo.util.schema import check_version, validate
from zoo.util.spreadsheet import Sheet, clean, parse_sheet
from zoo.util.text import read_text, unique_keys

_TIME = re.compile(r"((latency|time)( in)? ?)?(ms|milliseconds)|latency")
_LAYER_LIKE = re.compile(r"(stem|block|head|classifier)\W?\d|.*\dx\d+x\d")
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}")
_PLAIN = re.compile(r"[-+]?(\d+|(?=[.,]\d))(?:(?P<mark>[.,])\d*)?(e[-+]?\d+)?|[-+]?(nan|inf|infinity)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<group>[.,' ])\d{3}((?P=group)\d{3})*(?:(?!(?P=group))(?P<mark>[.,])\d+)?")
SHEET_NAME = "latency.csv"
VERSION = 1


def _read(entry: str, text: str) -> tuple[float, str | None]:
    """The number, and its decimal mark. An ambiguous number is read as a decimal."""
    if match := _PLAIN.fullmatch(text):
        return float(text.replace(",", ".")), match["mark"]
    if match := _GROUPED.fullmatch(text):
        return float(text.replace(match["group"], "").replace(",", ".")), match["mark"]
    if not text:
        raise InputError(f"{entry} has no time; fill in its ms cell")
    raise InputError(f"the time of {entry} must be a number of milliseconds, not {short_repr(text)}")


def _read_times(cells: Mapping[str, str], delimiter: str) -> list[float]:
    """A column's numbers. `cells` maps what to call an entry in an error to its cleaned cell.

    1,234 and 1.234 can each be a decimal or a thousand. The column's other numbers must say which.
    """
    texts = {entry: text.removesuffix("ms").strip() for entry, text in cells.items()}
    read = {entry: _read(entry, text) for entry, text in texts.items()}
    times = [validate(Ms, value, f"the time of {entry}") for entry, (value, _) in read.items()]
    doubts = {entry: match[1] for entry, text in texts.items() if (match := _AMBIGUOUS.fullmatch(text))}
    marks = {mark for entry, (_, mark) in read.items() if mark and entry not in doubts}
    if not marks and delimiter != ";" and "," not in doubts.values():
        marks = {"."}  # A plain CSV file.
    for entry, mark in doubts.items():
        if marks == {mark}:
            continue
        text = texts[entry]
        if len(doubts) == len(texts) > 2 and len(set(doubts.values())) == 1:  # Or every layer takes over a second.
            warnings.warn(f"every time is written like {text}: read as {read[entry][0]:g} ms", stacklevel=2)
            break
        raise InputError(
            f"the time of {entry}, {text}, is ambiguous, and the other rows do not settle it. "
            f"Write {text}0 for a decimal, or {text.replace(mark, '')} for a whole number"
        )
    return times


def _column(sheet: Sheet, name: str, is_it: Callable[[str], object]) -> int:
    found = [index for index, heading in enumerate(sheet.header) if is_it(heading)]
    if len(found) > 1:
        raise InputError(f"the header has {len(found)} columns for {name}; keep one")
    return found[0]


def _layer_rows(sheet: Sheet) -> Iterator[tuple[int, str, str]]:
    """Each layer's line number, name and cleaned time cell."""
    layer, ms = _column(sheet, "layer", "layer".__eq__), _column(sheet, "ms", _TIME.fullmatch)
    named = {index for index, heading in enumerate(sheet.header) if heading not in ("", "file")}
    for line, raw in sheet.rows:
        cells = dict(enumerate(map(clean, raw[:1000])))
        key, time = cells.get(layer, "").removesuffix(".onnx"), cells.get(ms, "")
        if not is_key(key) and not (time and _LAYER_LIKE.match(key[:100])):
            continue  # A note, a total or the header again. If it was meant as a layer, that layer is missed later.
        if not is_key(key):
            raise InputError(f"line {line}: {key[:100]!r} is not a layer's name, such as block-112x112x16-k5e3c32s2")
        spilled = ms + 1 not in named or len(raw) > len(sheet.header)
        if sheet.delimiter == "," and spilled and time.isdigit() and cells.get(ms + 1, "")[:1].isdigit():
            raise InputError(
                f"the time of {key} (line {line}) is split by a comma: {time},{cells[ms + 1]}. Use a decimal point"
            )
        if version := re.fullmatch(
            r"v?(\d{1,6})", dict(zip(sheet.header, cells.values(), strict=False)).get("version", "")
        ):
            check_version(version[1], VERSION)
        yield line, key, time


def read_sheet(text: str) -> CostTable | None:
    """The table in a CSV file's text. None if it has no header with the columns layer and ms."""
    if not (sheet := parse_sheet(text, lambda header: "layer" in header and any(map(_TIME.fullmatch, header)))):
        return None
    if not (rows := list(_layer_rows(sheet))):
        raise InputError("it has a header, but no layers; `zoo profile --template` writes their rows")
    times = _read_times({f"{key} (line {line})": time for line, key, time in rows}, sheet.delimiter)
    once = unique_keys((key, time) for (_, key, _), time in zip(rows, times, strict=True))
    return CostTable("ms", layers=once, origin="csv")


def _sheet(layers: dict[str, Layer]) -> bytes:
    """The empty table. Every cell starts with a letter: a spreadsheet would make a number of 3e3, and a date of 1-3."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["layer", "ms", "file", "description", "version"])
    writer.writerows([key, "", f"layers/{key}.onnx", str(layer), f"v{VERSION}"] for key, layer in layers.items())
    return text.getvalue().encode()


def _is_untouched(path: Path) -> bool:
    """Whether it is a template as we write them. Anything else may hold someone's work, in any column or form."""
    header, row = re.escape(_sheet({}).decode()), rf'(?:([\w.-]+),,layers/\1\.onnx,.*\)"?,v{VERSION}\r\n)*'
    with suppress(InputError):
        return bool(re.fullmatch(header + row, read_text(path)))
    return False


def write_template(
    each_layer: Iterable[Layer], path: str | os.PathLike[str], batch_size: int = 1, force: bool = False
) -> tuple[Path, int]:
    """Writes an empty table at or in `path`, and each layer as ONNX beside it. Returns the file and its rows."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".csv":
        path /= SHEET_NAME
    if os.path.exists(path) and not force and not _is_untouched(path):
        raise InputError(f"{path} exists, and may be filled in. Give another --output, or --force to replace it")
    layers = {key_of(layer): layer for layer in dict.fromkeys(each_layer)}
    with private_randomness():
        for key, layer in layers.items():
            model = onnx_bytes(keep_scale(build_layer(layer)), [torch.zeros(batch_size, *layer.in_shape)])
            atomic_write(path.parent / "layers" / f"{key}.onnx", model)
    return atomic_write(path, _sheet(layers)), len(layers)
