"""front.json: the networks that `zoo export` has taken from a search, each with its cost and its accuracy."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.runs.folder import FRONT
from zoo.util.checks import number, whole
from zoo.util.fields import Fields, listed, one_of, read_json, text
from zoo.util.files import write_whole

VERSION = 1
_LARGE = 10**15


@dataclass(frozen=True)
class Export:
    """`target` and `predicted` are in the front's `cost_unit`. `folder` is relative to the run's."""

    folder: str
    target: float
    predicted: float
    measured_ms: float
    measured_with: str
    val_accuracy: float
    val_images: int
    parameters: int
    architecture: str
    path: list[int]


@dataclass
class Front:
    """The file's content."""

    cost_unit: str
    exports: list[Export] = field(default_factory=list)
    stored: dict[str, Any] = field(default_factory=dict)  # The file as it was read, with any keys of the user's.


def _export(fields: Fields) -> Export:
    values: dict[str, Any] = {key: fields.get(key, text) for key in ("folder", "measured_with", "architecture")}
    values |= {key: float(fields.get(key, number, 0, _LARGE)) for key in ("target", "predicted", "measured_ms")}
    values |= {key: fields.get(key, whole, 0, _LARGE) for key in ("val_images", "parameters")}
    path = [whole(f"each of {fields.name('path')}", pick, 0, _LARGE) for pick in fields.get("path", listed, 0, 10**6)]
    return Export(**values, val_accuracy=float(fields.get("val_accuracy", number, 0, 1)), path=path)


def read_front(run: Path) -> Front | None:
    if not (path := run / FRONT).exists():
        return None
    try:
        fields = Fields(read_json(path))
        if (version := fields.get("version", whole, 1, 10**6)) > VERSION:
            raise InputError(f"version is {version}, but this release reads up to {VERSION}; upgrade dynamic-zoo")
        rows = enumerate(fields.get("exports", listed, 0, 10**6))
        exports = [_export(Fields(row, f"exports[{at}]")) for at, row in rows]
        return Front(fields.get("cost_unit", one_of, "ms", "MMACs"), exports, fields.values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def add_to_front(run: Path, cost_unit: str, export: Export) -> None:
    """Takes the place of an export with the same budget. The caller holds the run's lock."""
    stored = (read_front(run) or Front(cost_unit)).stored
    rows = {row["target"]: row for row in stored.get("exports", ())}
    rows[export.target] = rows.get(export.target, {}) | asdict(export)
    values = stored | {"version": VERSION, "cost_unit": cost_unit, "exports": [rows[key] for key in sorted(rows)]}
    write_whole(run / FRONT, json.dumps(values, indent=2) + "\n")


def unbeaten(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, accuracy) pairs that no other equals or beats in both, cheapest first."""
    kept: list[tuple[float, float]] = []
    for cost, accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if not kept or accuracy > kept[-1][1]:
            kept.append((cost, accuracy))
    return kept
