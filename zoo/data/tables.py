"""A table of labels, as CSV or JSON Lines: which of its columns give the file, the label and the split."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from zoo.data.split_names import parse
from zoo.errors import InputError, naming
from zoo.util.checks import some
from zoo.util.spreadsheet import Sheet, clean, heading, parse_sheet, trim
from zoo.util.text import parse_json, read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
ONE_HOT_NAME = "_classes.csv"  # Roboflow's
MAX_BYTES = 256 << 20
# Each column's headings, without spaces. An earlier pattern wins: beside `filename`, an `id` is only a row's number.
_IMAGE = "(image|img|photo|picture|file|imagefile)"
_HEADINGS = {
    "file": (
        f"({_IMAGE}|rel|relative)?paths?",
        f"({_IMAGE}|f)names?|(image)?files?",
        f"{_IMAGE}s?",
        f"{_IMAGE}(id|index)",
        "id(code)?",
        "name",
        "(?!label|class|category).+(id|path|file|filename)",
    ),
    "label": (
        "(label|class|category)names?",
        "labels?|class(es)?",
        "category|target|species|breed|diagnosis|tag",
        "(label|class|category)(id|index|idx)|y|dx",
    ),
    "split": ("splits?|subset|partition", "(data)?set|usage|phase"),
}


class NoLabels(InputError):
    """The file is no table of these images' labels. In a folder, another may be."""


def cell(cells: Sequence[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


@lru_cache(4096)
def _bit(text: str) -> bool | None:
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(clean(text).replace(",", ".") or 0))
    return {"false": False, "true": True}.get(clean(text))


@lru_cache(4096)
def split_in(text: str) -> str | None:
    split, rest = parse(word := clean(text))
    return "val" if word == "dev" else None if rest else split


@lru_cache(4096)
def label_text(text: str) -> str:
    """Labels are text: 1, 1.0 and 1,000 are three classes."""
    return unicodedata.normalize("NFC", " ".join(trim(text.replace("\0", "")).split()))


@dataclass(frozen=True)
class Table:
    """`labels` is one column, or one for each class if they are one-hot. `guessed` says that no heading named it."""

    sheet: Sheet
    file: int
    labels: list[int]
    split: int | None
    one_hot: bool = False
    guessed: bool = False

    def label(self, cells: Sequence[str]) -> str:
        if not self.one_hot:
            return label_text(cell(cells, self.labels[0]))
        bits = {label_text(self.sheet.titles[at]): _bit(cell(cells, at)) for at in self.labels}
        if odd := [name for name, bit in bits.items() if bit is None]:
            raise InputError(f"the column {odd[0]!r} must hold 0 or 1")
        if len(names := [name for name, bit in bits.items() if bit]) > 1:
            raise InputError(f"it has several labels ({some(names)}), and a classifier takes one for each image")
        return "" if not names or names[0] == "Unlabeled" else names[0]


def _columns(header: Sequence[str], role: str) -> list[int]:
    words = [text.replace(" ", "") for text in header]
    found = ([at for at, word in enumerate(words) if re.fullmatch(pattern, word)] for pattern in _HEADINGS[role])
    return next(filter(None, found), [])


def _column(sheet: Sheet, role: str) -> int | None:
    if len(found := _columns(sheet.header, role)) > 1:
        names = " and ".join(repr(sheet.header[at]) for at in found)
        raise InputError(f"the columns {names} could each be the {role}. Rename all but one.")
    return found[0] if found else None


def _from_json_lines(text: str) -> Sheet:
    records = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            with naming(f"row {number}"):
                records[number] = parse_json(line)
    titles = list(dict.fromkeys(key for record in records.values() for key in record))
    header = list(map(heading, titles))
    labels = [titles[at] for at in _columns(header, "label")]

    def as_cell(number: int, title: str) -> str:
        value = records[number].get(title)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, list | dict) and value and title in labels:
            raise InputError(f"row {number}: it has several labels, and a classifier takes one for each image")
        return value if isinstance(value, str) else "" if value in (None, []) else json.dumps(value)

    return Sheet(",", header, [(number, [as_cell(number, title) for title in titles]) for number in records], titles)


def _sheet(path: str) -> Sheet | None:
    if path.lower().endswith(WORKBOOKS):
        raise InputError("workbooks are not read. Save the sheet as CSV in UTF-8, and give that file.")
    text = read_text(path, MAX_BYTES)
    if path.lower().endswith(".jsonl"):
        return _from_json_lines(text)
    both = parse_sheet(text, lambda header: bool(_columns(header, "file") and _columns(header, "label")))
    return both or parse_sheet(text, lambda header: bool(_columns(header, "file")) and sum(map(bool, header)) > 1)


def read_table(path: str) -> Table:
    advice = "Begin it with: file,label"
    if (sheet := _sheet(path)) is None or not _columns(sheet.header, "file"):
        raise NoLabels(f"it has no header with a file column and a label column. {advice}")
    file = (
        _columns(sheet.header, "file")[0]
        if (is_roboflow := os.path.basename(path) == ONE_HOT_NAME)
        else _column(sheet, "file")
    )
    assert file is not None

    def values(column: int) -> set[str]:
        return {cell(cells, column) for _, cells in sheet.rows if cell(cells, file) != sheet.titles[file]}

    if is_roboflow:  # Its classes may have any name, such as "label". A column with no 1 is none.
        columns = [at for at in range(len(sheet.titles)) if at != file and any(map(_bit, values(at)))]
        return Table(sheet, file, columns or [file], None, one_hot=True)
    label, split = _column(sheet, "label"), _column(sheet, "split")
    if split is not None and "split" not in sheet.header[split] and not any(map(split_in, values(split))):
        split = None  # Such a column may say which hospital or camera an image is from.
    if label is not None:
        return Table(sheet, file, [label], split)
    rest = [at for at, text in enumerate(sheet.header) if text and "unnamed" not in text and at not in (file, split)]
    if len(rest) > 1 and all(_bit(value) is not None for at in rest for value in values(at)):
        return Table(sheet, file, rest, split, one_hot=True, guessed=True)
    is_class = len(rest) == 1 and not re.search("text|caption|prompt|url|height|width|size|date", sheet.header[rest[0]])
    if is_class and len(values(rest[0])) <= max(2, 0.9 * len(sheet.rows)):
        return Table(sheet, file, rest, split, guessed=True)
    raise NoLabels(
        f"none of its columns ({some(filter(None, sheet.titles), 10)}) is called label. Rename the one that is."
    )
