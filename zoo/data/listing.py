"""Walks folders in an order that no file system changes, past the files that operating systems leave behind."""

import os
from collections.abc import Iterator

from zoo.data.stores import canonical

_SYSTEM = {
    *("__macosx", "__pycache__", "@eadir", "@recycle", "#recycle", "#snapshot", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information"),
}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM


def children(folder: str) -> tuple[list[str], list[str]]:
    """The names of the visible folders and files. A broken link is a file, so that it is reported when it is read."""
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_symlink() and not os.path.exists(entry):
                files.append(entry.name)
            elif entry.is_dir():
                folders.append(entry.name)
            elif entry.is_file():  # not a pipe or a device, whose reader could wait for ever
                files.append(entry.name)
    return sorted(folders, key=_order), sorted(files, key=_order)


def walk(root: str, prefix: str = "", ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """The visible files at any depth below `root/prefix`, relative to `root`. Follows links, except those upwards."""
    folder = os.path.join(root, prefix)
    real = os.path.join(os.path.realpath(folder), "")
    if any(ancestor.startswith(real) for ancestor in ancestors):
        return
    folders, files = children(folder)
    for name in files:
        yield prefix + name
    for name in folders:
        yield from walk(root, f"{prefix}{name}/", (*ancestors, real))


def _order(name: str) -> str:
    # The second part orders two names that differ only in how their accents are encoded.
    return name if name.isascii() else f"{canonical(name)}\0{name}"
