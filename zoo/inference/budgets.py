"""The budgets to export, and where each goes. All are checked before any is worked on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from pathlib import Path

from zoo.errors import InputError
from zoo.models.searchable import Searchable
from zoo.pretrained.config import CONFIG_NAME
from zoo.runs.folder import EXPORTS, FRONT
from zoo.runs.front import Export, read_front

SPREAD = 6
_FLAGS = {"ms": "--target-ms", "MMACs": "--target-macs"}


@dataclass(frozen=True)
class Budget:
    """One network to export."""

    target: float
    path: list[int]
    folder: str  # Relative to the run's.
    done: Export | None  # An earlier export that stands.


def _rounded_up(cost: float) -> float:
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(cost)))


def spread(supernet: Searchable) -> list[float]:
    """From the cheapest network to the likeliest, which every larger budget would give again. No two give the same."""
    low, high = supernet.cost_range()[0], supernet.cost_of(supernet.likeliest_path())
    found: dict[tuple[int, ...], float] = {}
    for place in range(SPREAD):
        target = _rounded_up(low + (high - low) * place / (SPREAD - 1))
        found.setdefault(tuple(supernet.likeliest_path(target)), target)
    return list(found.values())


def plan(run: Path, supernet: Searchable, targets: Sequence[float], unit: str | None, force: bool) -> list[Budget]:
    own = supernet.cost_unit
    if unit not in (None, own):
        raise InputError(
            f"this search's costs are in {own}, so its budgets are {_FLAGS[own]}, not {_FLAGS[unit or own]}"
        )
    if (front := read_front(run)) and front.cost_unit != own:
        raise InputError(f"{run / FRONT} is in {front.cost_unit} and this search in {own}. Move that file away.")
    earlier = {export.target: export for export in front.exports} if front else {}
    budgets = []
    for target in sorted({supernet.check_budget(target) for target in targets}) or spread(supernet):
        path, folder = supernet.likeliest_path(target), f"{EXPORTS}/{repr(target).removesuffix('.0')}{own.lower()}"
        done = earlier.get(target)
        if force or not (done and done.path == path and (run / folder / CONFIG_NAME).is_file()):
            done = None
            if os.path.lexists(run / folder) and not (run / folder).is_dir():
                raise InputError(f"{run / folder} is a file, where an export's folder would go. Move it away.")
            if not force and any((run / folder).glob("*")):
                raise InputError(
                    f"{run / folder} exists, and is not this export as {FRONT} has it. --force replaces it."
                )
        budgets.append(Budget(target, path, folder, done))
    return budgets
