"""A run's roster of images, as a file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import Data
from zoo.data.dataset import hold_out
from zoo.data.roster import ROW, Roster
from zoo.errors import InputError, naming
from zoo.migrations.rosters import upgrade
from zoo.runs.config import open_config
from zoo.runs.folder import CONFIG, ROSTER, has_checkpoint
from zoo.util.checks import one_line
from zoo.util.files import atomic_write
from zoo.util.schema import check_version

VERSION = 2


def _save(run: Path, roster: Roster) -> None:
    facts = {"version": VERSION} | {name: value for name, value in vars(roster).items() if name != "rows"}
    arrays: dict[str, Any] = roster.rows | {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)}
    atomic_write(run / ROSTER, lambda file: np.savez_compressed(file, **arrays))


def record(run: Path, data: Data) -> None:
    """Writes the roster of a run that starts. One that resumes keeps its own."""
    if not (has_checkpoint(run) and (run / ROSTER).exists()):
        _save(run, Roster.of(data))


def load(run: Path) -> Roster | None:
    def draw(labels: np.ndarray, wanted: list[str]) -> dict[str, np.ndarray]:
        return hold_out(labels, len(facts["identity"]["classes"]), wanted, open_config(run / CONFIG).seed)

    if not (path := run / ROSTER).exists():
        return None
    with naming(path):
        try:
            with np.load(path, allow_pickle=False) as file:
                facts = json.loads(file["facts"].tobytes())
                check_version(facts["version"], VERSION)
                rows = upgrade({name: file[name] for name in file.files if name != "facts"}, facts, draw)
            scale = tuple(facts["mean"]), tuple(facts["std"]), facts.get("pixel_range") and tuple(facts["pixel_range"])
            rows = {name: each.astype(ROW) for name, each in rows.items()}
            return Roster(rows, facts["identity"], *scale, facts.get("crop_mode", "center"), facts["unreadable"])
        except InputError:
            raise
        except Exception as error:  # A damaged archive raises anything.
            raise InputError(f"it is damaged ({one_line(error)}). Restore it, or remove it.") from None


def note_unreadable(run: Path, image: str) -> None:
    """From now on, the run takes data in which a few images were replaced or removed."""
    if (roster := load(run)) and not roster.unreadable:
        _save(run, replace(roster, unreadable="/".join(Path(image).parts[-2:])))
