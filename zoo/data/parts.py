"""One split's labelled images, from class folders or from a table's rows, and the `Source` that such parts make."""

import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zoo.data.dataset import Source
from zoo.data.decode import is_image_name
from zoo.data.layout import Place
from zoo.data.listing import walk
from zoo.data.stores import FileStore, Names, canonical, file_size, no_images
from zoo.errors import InputError
from zoo.util.checks import MAX_CLASSES, some


class Row(NamedTuple):
    """One image of a table."""

    line: int
    name: str
    label: str
    split: str


class Listed(NamedTuple):
    """Some rows of a `table`. Their names are relative to `root`."""

    table: str
    root: str
    rows: list[Row]


Part = Place | Listed


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Sorted as class folders are. If all are whole numbers, by value, so that 0 to N - 1 keep their places."""
    names = sorted(set(labels))
    if len(names) > MAX_CLASSES:
        raise InputError(f"there are {len(names):,} labels, and the limit is {MAX_CLASSES:,} classes")
    numbers = all(re.fullmatch(r"[0-9]{1,18}(\.0)?", name) for name in names)
    return tuple(sorted(names, key=lambda name: int(name.partition(".")[0])) if numbers else names)


def _labels(part: Part) -> set[str]:
    return set(part.classes.values()) if isinstance(part, Place) else {row.label for row in part.rows}


def _images(part: Part) -> Iterator[tuple[str, str]]:
    if isinstance(part, Listed):
        yield from ((row.name, row.label) for row in part.rows)
        return
    above = (os.path.join(os.path.realpath(part.root), ""),)
    for folder, label in part.classes.items():
        yield from ((name, label) for name in walk(part.root, f"{folder}/", above) if is_image_name(name))


def _store(part: Part, classes: Sequence[str]) -> FileStore:
    if unknown := _labels(part).difference(classes):
        named, advice = some(map(repr, sorted(unknown))), "or add training images for them."
        if isinstance(part, Place):
            lack = f"{part.root} has classes that the training images lack: {named}"
            raise InputError(f"{lack}. Rename or remove these folders, {advice}")
        lack = f"row {next(row.line for row in part.rows if row.label in unknown)}: there are no training images of"
        raise InputError(f"{part.table}: {lack} {named}. Correct or remove these rows, {advice}")
    numbers, names, sizes, labels = {name: at for at, name in enumerate(classes)}, Names(), array("q"), array("q")
    for name, label in _images(part):
        names.append(name)
        sizes.append(file_size(os.path.join(part.root, name)))
        labels.append(numbers[label])
    return FileStore(part.root, names, np.frombuffer(sizes, np.int64), np.frombuffer(labels, np.int64))


def assemble(path: str, parts: dict[str, Part], needs_train: bool, notes: list[str]) -> Source:
    """The training part names the classes or, for data that is only scored, all parts do."""
    naming = [parts["train"]] if needs_train else list(parts.values())
    labels = set().union(*map(_labels, naming))
    in_folders = isinstance(parts.get("train", naming[0]), Place)
    classes = tuple(sorted(labels)) if in_folders else in_order(labels)
    if twice := [name for name in classes if f"{name}.0" in labels]:
        notes.append(f"Labels are text, so {twice[0]} and {twice[0]}.0 are two classes.")
    stores = {split: _store(part, classes) for split, part in parts.items()}
    name, train = canonical(os.path.basename(path)), stores.get("train") or no_images()
    return Source(name, classes, train, stores.get("val"), stores.get("test"), notes=tuple(notes))
