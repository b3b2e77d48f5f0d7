"""A run's roster of images, as a file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.roster import ROW, Roster
from zoo.errors import InputError, naming
from zoo.runs.folder import ROSTER
from zoo.util.checks import one_line
from zoo.util.files import atomic_write
from zoo.util.schema import check_version

VERSION = 1


def save(run: Path, roster: Roster) -> None:
    facts = {"version": VERSION} | {name: value for name, value in vars(roster).items() if name != "rows"}
    arrays: dict[str, Any] = roster.rows | {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)}
    atomic_write(run / ROSTER, lambda file: np.savez(file, **arrays))


def load(run: Path, unreadable: str | None = None) -> Roster | None:
    """The run's roster, if it has met an unreadable image: one that it has noted, or this one."""
    if not (path := run / ROSTER).exists():
        return None
    with naming(path):
        try:
            with np.load(path, allow_pickle=False) as file:
                facts = json.loads(file["facts"].tobytes())
                check_version(facts["version"], VERSION)
                if not (unreadable := facts["unreadable"] or unreadable):
                    return None
                rows = {name: file[name].astype(ROW) for name in file.files if name != "facts"}
            return Roster(rows, facts["identity"], tuple(facts["mean"]), tuple(facts["std"]), unreadable)
        except InputError:
            raise
        except Exception as error:  # A damaged archive raises anything.
            raise InputError(f"it is damaged ({one_line(error)}). Remove it: unchanged data needs none.") from None


def note_unreadable(run: Path, image: str) -> None:
    if load(run) is None and (roster := load(run, image)):
        save(run, roster)
