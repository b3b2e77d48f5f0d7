"""front.json: the networks that `zoo export` has taken from a search, each with its cost and its accuracy."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from zoo.errors import naming
from zoo.runs.folder import FRONT
from zoo.util.files import atomic_write
from zoo.util.schema import Amount, Count, Float, Schema, check_version, validate, within
from zoo.util.text import read_json

VERSION = 1


@dataclass(frozen=True)
class Export:
    """`target` and `predicted` are in the front's `cost_unit`. `folder` is relative to the run's."""

    folder: str
    target: Amount
    predicted: Amount
    measured_ms: Amount
    measured_with: str
    val_accuracy: Annotated[Float, within(0, 1)]
    val_images: Count
    parameters: Count
    architecture: str
    path: list[Count]


class Front(Schema):
    """The file's content."""

    cost_unit: Literal["ms", "MMACs"]
    exports: list[Export]


def read_front(run: Path) -> Front | None:
    if not (path := run / FRONT).exists():
        return None
    with naming(path):
        check_version((stored := read_json(path)).get("version"), VERSION)
        return validate(Front, stored)


def add_to_front(run: Path, cost_unit: str, export: Export) -> None:
    """Takes the place of an export with the same budget. The caller holds the run's lock."""
    stored = read_json(run / FRONT) if read_front(run) else {}  # As it is, with any keys of the user's.
    rows = {row["target"]: row for row in stored.get("exports", ())}
    rows[export.target] = rows.get(export.target, {}) | asdict(export)
    values = stored | {"version": VERSION, "cost_unit": cost_unit, "exports": [rows[key] for key in sorted(rows)]}
    atomic_write(run / FRONT, json.dumps(values, indent=2) + "\n")


def unbeaten(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, accuracy) pairs that no other equals or beats in both, cheapest first."""
    kept: list[tuple[float, float]] = []
    for cost, accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if not kept or accuracy > kept[-1][1]:
            kept.append((cost, accuracy))
    return kept
