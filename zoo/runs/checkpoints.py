"""Checkpoints: written whole, checked when read, and unable to run code."""

import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from zoo.errors import InputError, naming
from zoo.migrations.runs import upgrade_checkpoint
from zoo.runs.folder import CHECKPOINTS, checkpoints_in
from zoo.util.checks import one_line
from zoo.util.files import atomic_write, writing
from zoo.util.schema import check_version

VERSION = 2
KEPT = 2
Checkpoint = dict[str, Any]


def save(folder: Path, step: int, state: dict[str, Any], sound_step: int) -> None:
    """Keeps the newest ones, and the newest up to `sound_step`, to which a run that diverges goes back."""

    def write(file: BinaryIO) -> None:
        try:
            torch.save({"version": VERSION} | state, file)
        except RuntimeError as error:  # How PyTorch reports the file's own error.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    atomic_write(folder / CHECKPOINTS / f"step-{step:09d}.pt", write)
    # Those of a later step were set aside as damaged, or this run would have resumed from them.
    listed = checkpoints_in(folder)
    sound = next((path for at, path in listed if at <= sound_step), None)
    for path in [path for _, path in listed[KEPT:] if path != sound] + list((folder / CHECKPOINTS).glob(".*.partial")):
        with suppress(OSError):
            path.unlink()


def go_back(folder: Path, sound_step: int) -> int | None:
    """Sets aside the checkpoints after `sound_step`, if one is then left, and returns that one's step."""
    listed = checkpoints_in(folder)
    left = next((at for at, _ in listed if at <= sound_step), None)
    for at, path in listed:
        if left is not None and at > left:
            with writing(path):
                path.replace(path.with_suffix(".diverged"))
    return left


def _read(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # `torch.load` does not check the sums.
        if archive.testzip() is not None:
            raise ValueError("a checksum does not match")
    state = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(state, dict) or not isinstance(state.get("version"), int):
        raise ValueError("it is not a checkpoint of this trainer")
    return state


def load_newest(folder: Path, warn: Callable[[str], None]) -> dict[str, Any] | None:
    """The newest that can be read. Damaged ones after it are renamed, so that they count no more."""
    damaged: list[tuple[Path, str]] = []
    for _, path in checkpoints_in(folder):
        try:
            state = _read(path)
        except (PermissionError, MemoryError) as error:
            raise InputError(f"cannot read {path}: {one_line(error)}") from None
        except Exception as error:
            damaged.append((path, one_line(error)[:100]))
            continue
        with naming(path):
            check_version(state["version"], VERSION)
        for bad, reason in damaged:
            warn(f"{bad} is damaged ({reason}). Resuming from {path.name} instead.")
            with writing(bad):
                bad.replace(bad.with_suffix(".damaged"))
        return upgrade_checkpoint(state)
    if damaged:
        raise InputError(
            f"{damaged[0][0]} is damaged ({damaged[0][1]}), and no earlier checkpoint can be read. "
            "Restore one, or start again in another --output folder."
        )
    return None


def data_identity(folder: Path) -> dict[str, Any] | None:
    """What the run knew of its data, if a checkpoint is left. That is mapped and not read, and never renamed."""
    for _, path in checkpoints_in(folder):
        with suppress(Exception):  # A damaged file raises anything. The one before it has the same answer.
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True)["data"])
    return None
