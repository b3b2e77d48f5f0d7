"""Labels files: a CSV table with a row for each image, which gives its file, its label and perhaps its split."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zoo.data.dataset import Source
from zoo.data.decode import is_image_name
from zoo.data.identity import some
from zoo.data.listing import SPLIT_NAMES
from zoo.data.stores import FileStore, Names, canonical, file_size, no_images
from zoo.errors import InputError, naming
from zoo.util.checks import MAX_CLASSES
from zoo.util.spreadsheet import Sheet, clean, heading, parse_sheet, trim
from zoo.util.text import read_text

SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
MAX_BYTES = 256 << 20
# Each column's headings, without spaces. An earlier pattern wins: beside `filename`, an `id` is only a row's number.
_IMAGE = "(image|img|photo|picture|file|imagefile)"
_HEADINGS = {
    "file": (f"({_IMAGE}|rel|relative)?paths?", f"({_IMAGE}|f)names?|(image)?files?", f"{_IMAGE}s?", f"{_IMAGE}?id"),
    "label": (
        "(label|class|category)names?",
        "labels?|class(es)?",
        "category|target|species|breed|diagnosis|tag",
        "(label|class|category)(id|index|idx)|y",
    ),
    "split": ("splits?|subset|partition", "(data)?set|usage|phase"),
}
_SPLITS = SPLIT_NAMES | {"dev": "val"}


class Row(NamedTuple):
    """One image of a labels file. `name` is relative to that file's folder."""

    line: int
    name: str
    label: str
    split: str


def _columns(header: Sequence[str], role: str) -> list[int]:
    words = [text.replace(" ", "") for text in header]
    found = ([at for at, word in enumerate(words) if re.fullmatch(pattern, word)] for pattern in _HEADINGS[role])
    return next(filter(None, found), [])


def _column(sheet: Sheet, role: str) -> int | None:
    if len(found := _columns(sheet.header, role)) > 1:
        names = " and ".join(repr(sheet.header[at]) for at in found)
        raise InputError(f"the columns {names} could each be the {role}. Rename all but one.")
    return found[0] if found else None


def _label(cell: str) -> str:
    """pandas writes 3 as 3.0 once a column has an empty cell."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", " ".join(trim(cell).split())))


def _locate(root: str, cell: str) -> str | None:
    """The file's name on this disk. Windows separates with backslashes, and macOS decomposes accents."""
    name = trim(cell).replace("\\", "/")
    for spelling in (cell, name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        if os.path.isfile(path := os.path.join(root, spelling)):
            return os.path.relpath(path, root)
    return None


def _rows(sheet: Sheet, root: str, skip_corrupt: bool) -> Iterator[Row]:
    columns = [_column(sheet, role) for role in _HEADINGS]
    width = max(at for at, text in enumerate(sheet.header) if text) + 1
    for line, cells in sheet.rows:
        file, label, split = (cells[at] if at is not None and at < len(cells) else "" for at in columns)
        name = _locate(root, file)
        if name is None and not is_image_name(trim(file)):
            is_note = sum(bool(trim(cell)) for cell in cells) < 2 and not trim(label)
            if is_note or heading(cells[0]) in ("total", "sum", sheet.header[0] or None):
                continue  # A note, a total or the header again.
        with naming(f"row {line}"):
            if "\ufffd" in file + label:
                raise InputError("it cannot be decoded as text. Save the sheet as CSV in UTF-8.")
            if "\n" in (file.strip() + label.strip()):
                raise InputError("a cell runs over several lines. Look for an unclosed quote at or above this row.")
            if any(map(trim, cells[len(sheet.header) :])) and width == len(sheet.header):
                raise InputError(f"it has more cells than the header. Put a name with {sheet.delimiter!r} in quotes.")
            if not trim(file):
                raise InputError("it names no file. Fill that in, or remove the row.")
            if name is None and not skip_corrupt:
                raise InputError(
                    f"there is no image {trim(file)} in {root}. Paths start from this file's folder. "
                    "Correct or remove the row, or pass --skip-corrupt to skip such files."
                )
            if (word := clean(split)) and word not in _SPLITS:
                raise InputError(f"the split must be train, val or test, not {trim(split)!r}")
        yield Row(line, name or trim(file), _label(label), _SPLITS.get(word, ""))


def _once_each(rows: Sequence[Row]) -> list[Row]:
    """Each image's row, by name, so that sorting the sheet does not change the data."""
    seen: dict[str, Row] = {}
    for row in rows:
        first = seen.setdefault(row.name, row)
        for what, old, new in (("labels", first.label, row.label), ("splits", first.split, row.split)):
            if old != new:
                raise InputError(
                    f"row {row.line}: {row.name} has two {what}, {new!r} here and {old!r} in row {first.line}. "
                    "Keep one of the rows."
                )
    return sorted(seen.values(), key=lambda row: canonical(row.name))


def _classes(rows: Sequence[Row]) -> tuple[str, ...]:
    """Sorted as class folders are. If all are numbers, by value, so that 0 to N - 1 keep their places."""
    seen: dict[str, Row] = {}
    for row in {row.label: row for row in reversed(rows)}.values():
        if (other := seen.setdefault(row.label.casefold(), row)) is not row:
            raise InputError(
                f"{row.label!r} in row {row.line} and {other.label!r} in row {other.line} differ only in letter case. "
                "Spell them alike or, if they are two classes, rename one."
            )
    if len(seen) > MAX_CLASSES:
        raise InputError(f"it has {len(seen):,} labels, and the limit is {MAX_CLASSES:,} classes")
    names = sorted(row.label for row in seen.values())
    return tuple(sorted(names, key=int) if all(re.fullmatch("[0-9]{1,18}", name) for name in names) else names)


def store_of(root: str, rows: Sequence[Row], classes: Sequence[str]) -> FileStore:
    numbers, names = {name: number for number, name in enumerate(classes)}, Names()
    if unknown := [row for row in rows if row.label not in numbers]:
        raise InputError(
            f"row {unknown[0].line}: there are no training images of {some(sorted({repr(r.label) for r in unknown}))}. "
            "Correct or remove these rows, or add training images for them."
        )
    for row in rows:
        names.append(row.name)
    sizes = np.array([file_size(os.path.join(root, row.name)) for row in rows], np.int64)
    return FileStore(root, names, sizes, np.array([numbers[row.label] for row in rows], np.int64))


def read_annotations(path: str, notes: list[str]) -> list[Row]:
    """Tiny-ImageNet's val_annotations.txt: no header, and a file and a class at the start of each line.

    People keep a part of the images and the whole of this file, so a row with no image is only noted.
    """
    root, rows, absent = os.path.dirname(path), [], 0
    with naming(path):
        for line, text in enumerate(read_text(path, MAX_BYTES).splitlines(), 1):
            if len(cells := text.split()) == 1:
                raise InputError(f"row {line}: {cells[0]} has no label. Fill that in, or remove the row.")
            if not cells:
                continue
            if name := _locate(root, cells[0]) or _locate(root, f"images/{cells[0]}"):
                rows.append(Row(line, name, canonical(cells[1]), "val"))
            else:
                absent += 1
        if not rows:
            raise InputError(
                "none of its images is beside it, or in a folder images there" if absent else "it is empty"
            )
        if absent:
            notes.append(f"Left out {absent:,} row(s) of {path}: their images are not there.")
        return _once_each(rows)


def _by_split(rows: list[Row], notes: list[str]) -> dict[str, list[Row]]:
    if any(row.split for row in rows) and (lacking := next((row for row in rows if not row.split), None)):
        raise InputError(f"row {lacking.line}: {lacking.name} has no split. Write train, val or test.")
    tests = [row for row in rows if row.split == "test"]
    if 0 < len(tests) < len(rows) and not any(row.label for row in tests):
        notes.append(f"Left out the {len(tests):,} test rows: they have no labels, so they cannot be scored.")
        rows = [row for row in rows if row.split != "test"]
    if lacking := next((row for row in rows if not row.label), None):
        raise InputError(f"row {lacking.line}: {lacking.name} has no label. Fill that in, or remove the row.")
    splits: dict[str, list[Row]] = {}
    for row in _once_each(rows):
        splits.setdefault(row.split or "train", []).append(row)
    return splits


def read_labels(path: str, skip_corrupt: bool, needs_train: bool = True) -> Source:
    root, notes = os.path.dirname(os.path.abspath(path)), list[str]()
    with naming(path):
        if path.lower().endswith(WORKBOOKS):
            raise InputError("workbooks are not read. Save the sheet as CSV in UTF-8, and give that file.")
        # Bytes that are not UTF-8 may stand in columns that nobody reads.
        text = read_text(path, MAX_BYTES, errors="replace")
        if not (sheet := parse_sheet(text, lambda header: all(_columns(header, role) for role in ("file", "label")))):
            raise InputError("it has no header with a file column and a label column. Begin it with: file,label")
        if not (splits := _by_split(list(_rows(sheet, root, skip_corrupt)), notes)):
            raise InputError("it has a header, but no images")
        if needs_train and "train" not in splits:
            raise InputError(f"all its rows are {' or '.join(sorted(splits))}. Add the training images.")
        classes = _classes(splits["train"] if needs_train else [row for rows in splits.values() for row in rows])
        stores = {split: store_of(root, rows, classes) for split, rows in splits.items()}
    name, train = canonical(os.path.basename(path)), stores.get("train") or no_images()
    return Source(name, classes, train, stores.get("val"), stores.get("test"), notes=tuple(notes))
