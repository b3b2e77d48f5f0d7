"""Labels files: tables with a row for each image, which gives its file, its label and perhaps its split."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zoo.data.dataset import Source
from zoo.data.decode import is_image_name
from zoo.data.finder import Finder, by_path
from zoo.data.listing import children
from zoo.data.parts import Listed, Part, Row, assemble
from zoo.data.split_names import parse, split_of_path
from zoo.data.stores import canonical
from zoo.data.tables import MAX_BYTES, ONE_HOT_NAME, NoLabels, Table, cell, read_table, split_in
from zoo.errors import InputError, naming
from zoo.util.spreadsheet import heading, trim
from zoo.util.text import read_text

ANNOTATIONS = "val_annotations.txt"  # Tiny-ImageNet's
# These names say that the table labels the folder that it lies in.
OWN_TABLES = ("metadata.csv", "metadata.jsonl", ONE_HOT_NAME, ANNOTATIONS)
TABLE_FOLDERS = re.compile("annotations?|labels?|lists?|meta(data)?|splits?|csv", re.IGNORECASE)


class Labels(NamedTuple):
    """A table's rows for each split, and what to say if they are used. `guessed` has the headings of label
    columns that were taken for lack of one called label.
    """

    parts: dict[str, Listed]
    notes: list[str]
    guessed: tuple[str, ...] = ()

    def goes_with(self, training: "Labels | None") -> bool:
        """The one other column of a test.csv is seldom a label, unless train.csv has its labels under that name."""
        return not self.guessed or training is None or self.guessed == training.guessed


def _rows(table: Table, finder: Finder, usual_split: str, skip_corrupt: bool) -> Iterator[Row]:
    sheet = table.sheet
    width = max(at for at, text in enumerate(sheet.titles) if trim(text)) + 1
    for line, cells in sheet.rows:
        file, split = cell(cells, table.file), cell(cells, table.split)
        with naming(f"row {line}"):
            name = finder.find(file, split_in(split) or usual_split)
            if name is None and not is_image_name(trim(file)):
                is_note = sum(bool(trim(text)) for text in cells) < 2 and not trim(cell(cells, table.labels[0]))
                if is_note or heading(cells[0]) in ("total", "sum", sheet.header[0] or None):
                    continue  # A note, a total or the header again.
            if "\n" in file.strip() + cell(cells, table.labels[0]).strip():
                raise InputError("a cell runs over several lines. Look for an unclosed quote at or above this row.")
            if any(map(trim, cells[len(sheet.header) :])) and width == len(sheet.header):
                raise InputError(f"it has more cells than the header. Put a name with {sheet.delimiter!r} in quotes.")
            if not trim(file):
                raise InputError("it names no file. Fill that in, or remove the row.")
            if name is None and not skip_corrupt:
                raise InputError(
                    f"there is no image {trim(file)} in {finder.root}. Paths start from this file's folder. "
                    "Correct or remove the row, or pass --skip-corrupt to skip such files."
                )
            if trim(split) and not split_in(split):
                raise InputError(f"the split must be train, val or test, not {trim(split)!r}")
            label = table.label(cells)
        yield Row(line, name or trim(file), label, split_in(split) or "")


def _once_each(rows: Sequence[Row]) -> list[Row]:
    """Each image's row, by name, so that sorting the sheet does not change the data."""
    seen: dict[str, Row] = {}
    spelt: dict[str, Row] = {}
    for row in rows:
        first = seen.setdefault(row.name, row)
        for what, old, new in (("labels", first.label, row.label), ("splits", first.split, row.split)):
            if old != new:
                raise InputError(
                    f"row {row.line}: {row.name} has two {what}, {new!r} here and {old!r} in row {first.line}. "
                    "Keep one of the rows."
                )
        if (other := spelt.setdefault(row.label.casefold(), row)).label != row.label:
            raise InputError(
                f"{other.label!r} in row {other.line} and {row.label!r} in row {row.line} differ only in letter case. "
                "Spell them alike or, if they are two classes, rename one."
            )
    return sorted(seen.values(), key=lambda row: canonical(row.name))


def _with_splits(rows: list[Row], split: str | None) -> list[Row]:
    """A row's split is in its column or else is the table's. With neither, folders such as train/ and test/ give it."""
    if any(row.split for row in rows):
        if lacking := next((row for row in rows if not row.split), None):
            raise InputError(f"row {lacking.line}: {lacking.name} has no split. Write train, val or test.")
        return rows
    folders = [] if split else [split_of_path(row.name) for row in rows]
    if "train" in folders and len(set(folders)) > 1 and all(folders):
        return [row._replace(split=folder or "") for row, folder in zip(rows, folders, strict=True)]
    return [row._replace(split=split or "train") for row in rows]


def _labelled(path: str, rows: list[Row], notes: list[str]) -> list[Row]:
    lacking = [row for row in rows if not row.label]
    tests = [row for row in rows if row.split == "test"]
    if lacking and (lacking == tests or os.path.basename(path) == ONE_HOT_NAME):
        kind = "test rows" if lacking == tests else "rows"
        notes.append(f"Left out the {len(lacking):,} {kind} of {path} that have no label.")
    elif lacking:
        raise InputError(f"row {lacking[0].line}: {lacking[0].name} has no label. Fill that in, or remove the row.")
    return [row for row in rows if row.label]


def _annotations(path: str, notes: list[str]) -> list[Row]:
    """Tiny-ImageNet's val_annotations.txt: no header, and a file and a class at the start of each line.

    People keep a part of the images and the whole of this file, so a row with no image is only noted.
    """
    root, rows, absent = os.path.dirname(path), [], 0
    for line, text in enumerate(read_text(path, MAX_BYTES).splitlines(), 1):
        if cells := text.split():
            if name := by_path(root, cells[0]) or by_path(root, f"images/{cells[0]}"):
                rows.append(Row(line, name, canonical(cell(cells, 1)), ""))
            else:
                absent += 1
    if not rows:
        raise NoLabels("none of its images is beside it, or in a folder images there" if absent else "it is empty")
    if absent:
        notes.append(f"Left out {absent:,} row(s) of {path}: their images are not there.")
    return rows


def split_of_table(path: str) -> str | None:
    """As in train.csv, or in train/metadata.csv."""
    folder, name = os.path.split(path)
    return parse(os.path.basename(folder)).split if name in OWN_TABLES else parse(os.path.splitext(name)[0]).split


def read_rows(path: str, split: str | None, skip_corrupt: bool) -> Labels:
    """`split` is that of the rows that name none. Raises `NoLabels` if the file labels none of the images near it."""
    root, notes, guessed = os.path.dirname(path), list[str](), tuple[str, ...]()
    try:
        if os.path.basename(path) == ANNOTATIONS:
            rows = _annotations(path, notes)
        else:
            table, usual = read_table(path), split_of_table(path) or split or "train"
            if not (files := [cell(cells, table.file) for _, cells in table.sheet.rows]):
                raise NoLabels("it has a header, but no images")
            for place in [root, os.path.dirname(root)][: 1 + bool(TABLE_FOLDERS.fullmatch(os.path.basename(root)))]:
                if (finder := Finder(place, files)).finds_any:
                    break
            else:
                first = f"{trim(files[0])!r} in row {table.sheet.rows[0][0]}"
                raise NoLabels(f"none of its images, such as {first}, is in {root} or in a folder there")
            root, rows = finder.root, list(_rows(table, finder, usual, skip_corrupt))
            guessed = tuple(table.sheet.header[at] for at in table.labels if table.guessed)
        if not any(row.label for row in rows):
            raise NoLabels("none of its rows has a label")
        parts: dict[str, Listed] = {}
        for row in _once_each(_labelled(path, _with_splits(rows, split), notes)):
            parts.setdefault(row.split, Listed(path, root, [])).rows.append(row)
    except InputError as error:
        raise (NoLabels if isinstance(error, NoLabels) else InputError)(f"{path}: {error}") from None
    return Labels(parts, notes, guessed)


def _companions(path: str) -> Iterator[tuple[str, str]]:
    """The other splits' tables that go with a training table: val.csv beside train.csv, or test/metadata.csv."""
    folder, name = os.path.split(path)
    if name in OWN_TABLES:
        parent, own = os.path.split(folder)
        others = {other: os.path.join(parent, other, name) for other in children(parent)[0]}
    else:
        own, suffix = os.path.splitext(name)
        others = {os.path.splitext(other)[0]: os.path.join(folder, other) for other in children(folder)[1]}
        others = {stem: other for stem, other in others.items() if other.endswith(suffix)}
    for stem, other in others.items():
        split, rest = parse(stem)
        if split in ("val", "test") and rest == parse(own).rest and os.path.isfile(other):
            yield str(split), other


def read_labels(path: str, skip_corrupt: bool, needs_train: bool = True, alone: bool = False) -> Source:
    """The data of the table that --data names. `alone` takes no split from the name of a table or a folder."""
    split = split_of_table(path := os.path.abspath(path))
    own = read_rows(path, "train" if split or alone else None, skip_corrupt)
    parts, notes = dict[str, Part](own.parts), own.notes
    if needs_train and "train" not in parts:
        raise InputError(f"{path}: all its rows are {' or '.join(sorted(parts))}. Add the training images.")
    for other_split, other in _companions(path) if split == "train" and not alone else ():
        if other_split not in parts:
            try:
                more = read_rows(other, other_split, skip_corrupt)
            except NoLabels as error:
                notes.append(f"Left out {str(error).partition('. ')[0]}.")
                continue
            if more.goes_with(own):
                parts, notes = {**more.parts, **parts}, notes + more.notes
    return assemble(path, parts, needs_train, notes)
