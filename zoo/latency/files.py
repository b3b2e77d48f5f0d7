"""Writes a file whole, or not at all."""

import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from zoo.errors import InputError


def _refusal(path: Path, error: OSError) -> InputError:
    reason = f"{error.filename} is a file" if isinstance(error, FileExistsError) else error.strerror
    return InputError(f"cannot write {path}: {reason}")


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _refusal(path, error) from error


def write_whole(path: str | os.PathLike[str], content: bytes) -> Path:
    path = Path(path).expanduser()
    part = path.parent / f".saving-{uuid.uuid4().hex}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        raise _refusal(path, error) from error
    finally:
        with suppress(OSError):
            part.unlink()
    return path
