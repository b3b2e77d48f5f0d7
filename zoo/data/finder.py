"""Finds the image that a cell of a table names: by its path, or by its id in the folders beside the table."""

import filecmp
import operator
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from zoo.data.decode import is_image_name
from zoo.data.listing import walk
from zoo.data.split_names import is_masks, split_of_path
from zoo.data.stores import canonical
from zoo.errors import InputError
from zoo.util.spreadsheet import trim

_TRIED = 200  # Cells, to learn whether a table gives paths.


def by_path(root: str, cell: str) -> str | None:
    """The file's name on this disk. Windows separates with backslashes, and macOS decomposes accents."""
    name = trim(cell).replace("\\", "/")
    for spelling in (cell, name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        if os.path.isfile(path := os.path.join(root, spelling)):
            return os.path.relpath(path, root)
    return None


def _parts(cell: str) -> list[str]:
    return [
        part
        for part in unicodedata.normalize("NFC", trim(cell)).replace("\\", "/").split("/")
        if part not in ("", ".", "..")
    ] or [""]


class Finder:
    """Gives names relative to `root`. `cells` is the table's whole column of files."""

    def __init__(self, root: str, cells: Sequence[str]) -> None:
        self.root = root
        self.by_id = not any(by_path(root, cell) for cell in cells[:: max(1, len(cells) // _TRIED)])
        self._index: dict[str, list[str]] = defaultdict(list)
        for name in filter(is_image_name, walk(root)) if self.by_id else ():
            base = canonical(name.rpartition("/")[2])
            self._index[base].append(name)
            self._index[base.rpartition(".")[0]].append(name)
        # A spreadsheet drops the zeros of 000123.
        for key in [key for key in self._index if key.isdecimal() and key[0] == "0"]:
            self._index.setdefault(key.lstrip("0") or "0", self._index[key])
        self.finds_any = not self.by_id or any(map(self._matches, cells))
        # Where train/1.png and test/1.png both exist, one must never stand in for the other.
        self._ids_repeat = self.by_id and any(len({*map(split_of_path, self._matches(c))}) > 1 for c in cells)

    def _matches(self, cell: str) -> list[str]:
        """The images of that name whose folders end most like the cell's."""
        *folders, base = _parts(cell)
        names = self._index.get(base) or self._index.get(base.removesuffix(".0"), [])  # pandas writes 7 as 7.0
        if not folders:
            return names
        shared = [sum(takewhile(bool, map(operator.eq, folders[::-1], _parts(name)[-2::-1]))) for name in names]
        return [name for name, count in zip(names, shared, strict=True) if count == max(shared) > 0]

    def find(self, cell: str, split: str) -> str | None:
        if not self.by_id:
            return by_path(self.root, cell)
        names = self._matches(cell)
        if self._ids_repeat:
            own = ([name for name in names if split_of_path(name) == each] for each in (split, None, "train"))
            names = next(filter(None, own), []) if split != "test" else next(own) or next(own)
        if len(names) > 1:
            names = [name for name in names if not is_masks(os.path.dirname(name))] or names
        for other in names[1:]:
            if not filecmp.cmp(os.path.join(self.root, names[0]), os.path.join(self.root, other), shallow=False):
                raise InputError(
                    f"{trim(cell)} could be {names[0]} or {other}. Write its path, or move one of them away."
                )
        return names[0] if names else None
