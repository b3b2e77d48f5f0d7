"""Reads a CSV table that someone filled in, however their spreadsheet saved it."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice

from zoo.errors import InputError
from zoo.latency.cells import clean, read_times
from zoo.latency.keys import is_key
from zoo.latency.stored import check_version
from zoo.latency.table import Entry, Table
from zoo.util.checks import one_line

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 100
_TIME = re.compile(r"((latency|time)( in)? ?)?(ms|milliseconds)|latency")
_LAYER_LIKE = re.compile(r"(stem|block|head|classifier)\W?\d|.*\dx\d+x\d")


@dataclass(frozen=True)
class Sheet:
    """`rows` holds each layer's line number, name, and cleaned time cell."""

    delimiter: str
    rows: list[tuple[int, str, str]]


def _columns(cells: list[str]) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {}
    for index, cell in enumerate(cells[:1000]):
        name = " ".join(re.sub(r"[\W_]", " ", clean(cell[:100])).split())
        columns.setdefault("ms" if _TIME.fullmatch(name) else name, []).append(index)
    return columns


def _is_header(cells: list[str]) -> bool:
    return {"layer", "ms"} <= _columns(cells).keys()


def _find_header(text: str) -> tuple[int, str] | None:
    """Line by line, so that a stray quote in a title cannot swallow the header."""
    for number, line in enumerate(islice(io.StringIO(text), MAX_TITLE_ROWS)):
        for delimiter in DELIMITERS:
            if _is_header(next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])):
                return number, delimiter
    return None


def parse_sheet(text: str) -> Sheet | None:
    """None if the text has no header row."""
    if (found := _find_header(text)) is None:
        return None
    skipped, delimiter = found
    reader = csv.reader(islice(io.StringIO(text), skipped, None), delimiter=delimiter, skipinitialspace=True)
    try:
        (_, header), *lines = [(skipped + reader.line_num, cells) for cells in reader if any(cells)]
    except csv.Error as error:
        raise InputError(f"line {skipped + reader.line_num} is not CSV: {one_line(error)}") from None
    columns = _columns(header)
    for name in ("layer", "ms"):
        if len(columns[name]) > 1:
            raise InputError(f"line {skipped + 1} has {len(columns[name])} columns for {name}; keep one")
    named = {index for name, indices in columns.items() if name and name != "file" for index in indices}
    layer, ms, rows = columns["layer"][0], columns["ms"][0], []
    for line, raw in lines:
        cells = dict(enumerate(map(clean, raw[:1000])))
        key, time = cells.get(layer, "").removesuffix(".onnx"), cells.get(ms, "")
        if not is_key(key):
            if not _LAYER_LIKE.match(key[:100]) or not time:
                continue  # A note, a total or the header again. If it was meant as a layer, that layer is missed later.
            raise InputError(f"line {line}: {key[:100]!r} is not a layer's name, such as block-112x112x16-k5e3c32s2")
        spilled = ms + 1 not in named or len(raw) > len(header)
        if delimiter == "," and spilled and time.isdigit() and cells.get(ms + 1, "")[:1].isdigit():
            raise InputError(
                f"the time of {key} (line {line}) is split by a comma: {time},{cells[ms + 1]}. Use a decimal point"
            )
        for index in columns.get("version", []):
            if match := re.fullmatch(r"v?(\d{1,6})", cells.get(index, "")):
                check_version(int(match[1]))
        rows.append((line, key, time))
    return Sheet(delimiter, rows)


def read_sheet(sheet: Sheet) -> Table:
    if not sheet.rows:
        raise InputError("it has a header, but no layers; `zoo profile --template` writes their rows")
    times = read_times({f"{key} (line {line})": time for line, key, time in sheet.rows}, sheet.delimiter)
    first: dict[str, tuple[int, float]] = {}
    for (line, key, _), time in zip(sheet.rows, times, strict=True):
        if first.setdefault(key, (line, time))[1] != time:
            raise InputError(f"{key} has two different times, on lines {first[key][0]} and {line}; keep one")
    return Table("csv", {key: Entry(time) for key, (_, time) in first.items()})
