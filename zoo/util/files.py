"""Writes a file whole, or not at all."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from zoo.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError inside into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        reason = f"{error.filename} is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"cannot write {path}: {reason}") from error


def remove(path: Path) -> bool:
    """Deletes a file, and says whether there was one."""
    with writing(path), suppress(FileNotFoundError):
        path.unlink()
        return True
    return False


def check_writable(path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


@contextmanager
def draft_in(folder: Path, name: str = "") -> Iterator[Path]:
    """A hidden path for a file or folder that is not ready yet. Whatever is left at it afterwards is removed.

    Under a lock, give a `name`: what a killed process left is then removed too.
    """
    draft = folder / f".{name or uuid.uuid4().hex}.partial"

    def clear() -> None:
        with suppress(OSError):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()

    folder.mkdir(parents=True, exist_ok=True)
    clear()
    try:
        yield draft
    finally:
        clear()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Renames a finished file, or a folder of files, to `path`, in a way that survives a power cut."""
    for file in draft.iterdir() if draft.is_dir() else [draft]:
        _sync(file)
    draft.replace(path)
    with suppress(OSError):  # Not every system can sync a folder.
        _sync(path.parent)


def atomic_write(path: str | os.PathLike[str], content: str | bytes | Callable[[BinaryIO], object]) -> Path:
    """Writes a file so that, wherever this is cut off, it is the old one or the new. A function gets the open file."""
    path = Path(path).expanduser()
    with writing(path), draft_in(path.parent) as draft:
        with draft.open("wb") as file:
            if callable(content):
                content(file)
            else:
                file.write(content.encode() if isinstance(content, str) else content)
        publish(draft, path)
    return path
