"""A finished run's folder: its settings, its summary and what it knew of its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from zoo.errors import InputError
from zoo.runs import config
from zoo.settings import Settings
from zoo.util.checks import number, whole
from zoo.util.fields import Fields, listed, one_of, read_json, text
from zoo.util.files import writing

VERSION = 1
_LARGE = 10**15


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """With the trainer's own lock, so that neither starts while the other writes."""
    lock = FileLock(folder / ".lock")
    with writing(folder):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"{folder} is in use by a run or an export that is still going. Wait for it.") from None
    try:
        yield
    finally:
        lock.release()


def _check_summary(summary: Fields) -> None:
    """All that is read from it, so that a damaged one is found before any work and not by the report after."""
    if (version := summary.get("version", whole, 1, 10**6)) > VERSION:
        raise InputError(f"version is {version}, but this release reads up to {VERSION}; upgrade dynamic-zoo")
    numbers = ["accuracy", "val_accuracy", "eval_images", "parameters", "steps", "best_step", "seconds"]
    for key in ("model", "data"):
        summary.get(key, text)
    summary.get("eval_split", one_of, "val", "test")
    summary.get("world_size", whole, 1, _LARGE)
    summary.get("classes", listed, 1, _LARGE)
    if "path" in summary.values:
        unit = "ms" if summary.get("cost_unit", one_of, "ms", "MMACs") == "ms" else "macs"
        numbers += [f"target_{unit}", f"predicted_{unit}", "measured_ms"]
        summary.get("measured_with", text)
        candidates = summary.child("candidates")
        path = summary.get("path", listed, len(candidates.values), len(candidates.values))
        for name, way in zip(candidates.values, path, strict=True):
            whole("each of path", way, 0, len(candidates.get(name, listed, 1, _LARGE)) - 1)
    for key in numbers:
        summary.get(key, number, 0, _LARGE)


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Settings
    summary: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (path := folder / "summary.json").exists():
            raise InputError(
                f"{folder} has not finished. Wait for it, or continue it: zoo train --resume --output {folder}"
            )
        try:
            _check_summary(summary := Fields(read_json(path)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        settings = Settings(**config.read_config(str(folder / "config.yaml")))
        # One process takes every rank's micro-batches in turn: they are known to fit, and BatchNorm sees the same.
        parts = min(settings.batch_size, settings.accumulate * int(summary.values["world_size"]))
        return cls(folder, replace(settings, accumulate=parts), summary.values)

    @property
    def searched(self) -> bool:
        return "path" in self.summary

    def data_identity(self) -> dict[str, Any] | None:
        """From a checkpoint, if one is left. It is mapped and not read, and never renamed as the trainer would."""
        for path in sorted(self.folder.glob("checkpoints/step-*.pt"), reverse=True):
            try:
                return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True)["data"])
            except Exception:  # A damaged file raises anything. The one before it has the same answer.
                continue
        return None
