"""summary.json, and the finished run that it describes."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.runs import checkpoints, config
from zoo.runs.folder import CONFIG, MODEL, SUMMARY
from zoo.settings import Settings
from zoo.util.checks import number, whole
from zoo.util.fields import Fields, listed, one_of, read_json, text
from zoo.util.files import write_whole

VERSION = 1
Summary = dict[str, Any]
_LARGE = 10**15


def is_search(summary: Summary) -> bool:
    return "path" in summary


def cost(summary: Summary, name: str) -> float:
    """A search's `target`, `predicted` or `expected` cost, in its `cost_unit`."""
    return summary[cost_key(name, summary["cost_unit"])]


def cost_key(name: str, unit: str) -> str:
    return f"{name}_{'ms' if unit == 'ms' else 'macs'}"


def write_summary(run: Path, summary: Summary) -> None:
    """To be written last: it marks the run finished."""
    write_whole(run / SUMMARY, json.dumps(summary, indent=2) + "\n")


def summary_at(run: Path, step: int) -> Summary | None:
    """The run's summary, if it had already finished at this step."""
    try:
        summary = read_json(run / SUMMARY)
    except InputError:
        return None
    return summary if summary.get("steps") == step and (run / MODEL).is_dir() else None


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
    if is_search(summary.values):
        unit = "ms" if summary.get("cost_unit", one_of, "ms", "MMACs") == "ms" else "macs"
        numbers += [f"target_{unit}", f"predicted_{unit}", "measured_ms"]
        summary.get("measured_with", text)
        candidates = summary.child("candidates")
        path = summary.get("path", listed, len(candidates.values), len(candidates.values))
        for name, pick in zip(candidates.values, path, strict=True):
            whole("each of path", pick, 0, len(candidates.get(name, listed, 1, _LARGE)) - 1)
    for key in numbers:
        summary.get(key, number, 0, _LARGE)


@dataclass(frozen=True)
class Run:
    """A finished run, opened for export or scoring."""

    folder: Path
    settings: Settings
    summary: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (path := folder / SUMMARY).exists():
            raise InputError(
                f"{folder} has not finished. Wait for it, or continue it: zoo train --resume --output {folder}"
            )
        try:
            _check_summary(summary := Fields(read_json(path)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        settings = Settings(**config.read_config(str(folder / CONFIG)))
        # One process takes every rank's micro-batches in turn: they are known to fit, and BatchNorm sees the same.
        parts = min(settings.batch_size, settings.accumulate * int(summary.values["world_size"]))
        return cls(folder, replace(settings, accumulate=parts), summary.values)

    @property
    def searched(self) -> bool:
        return is_search(self.summary)

    def data_identity(self) -> dict[str, Any] | None:
        return checkpoints.data_identity(self.folder)
