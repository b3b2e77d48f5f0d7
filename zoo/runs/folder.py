"""A run's folder: the names in it, finding it, and keeping other runs out of it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from zoo.errors import InputError
from zoo.pretrained.config import CONFIG_NAME
from zoo.util.files import writing

RUNS = Path("runs")
CONFIG, SUMMARY, METRICS, TABLE = "config.yaml", "summary.json", "metrics.jsonl", "latency.json"
REPORT, FRONT, ROSTER, PLAN = "report.html", "front.json", "roster.npz", "plan.json"
MODEL, SUPERNET, WHOLE, CHECKPOINTS, EXPORTS = "model", "supernet", "whole", "checkpoints", "exports"
# There from a run's first file to its first checkpoint, which clears such drafts away.
STARTING = f"{CHECKPOINTS}/.start.partial"
_RESULTS = (SUMMARY, MODEL, SUPERNET, WHOLE, REPORT, FRONT, EXPORTS)
_ENTRIES = (CONFIG, METRICS, TABLE, ROSTER, PLAN, CHECKPOINTS, *_RESULTS)
_LOCK = ".lock"
_LOCK_WAIT = 3  # Seconds for the processes of a run that was just killed to go.


def is_run(path: Path) -> bool:
    holds = [os.path.isfile(path / name) for name in (CONFIG, SUMMARY, METRICS, CONFIG_NAME)]
    return holds[0] and (holds[1] or holds[2]) and not holds[3]


def is_finished(run: Path) -> bool:
    return (run / SUMMARY).exists()


def checkpoints_in(run: Path) -> list[tuple[int, Path]]:
    """With their steps, newest first."""
    matches = [(re.fullmatch(r"step-(\d{9,})\.pt", path.name), path) for path in (run / CHECKPOINTS).glob("*")]
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def has_checkpoint(run: Path) -> bool:
    return bool(checkpoints_in(run))


def is_table_of(run: Path, table: str | None) -> bool:
    """Whether the user's own --latency-table lies where the run would store its copy."""
    return table is not None and Path(table).expanduser().resolve() == (run / TABLE).resolve()


def lock_identity(run: Path) -> int | None:
    """Changes when the folder is deleted and another run takes its name."""
    with suppress(OSError):
        return (run / _LOCK).stat().st_ino
    return None


def run_around(path: Path) -> Path | None:
    """The run whose model, supernet or export this folder or config file is."""
    path = Path(os.path.abspath(path))
    path = path.parent if path.name == CONFIG_NAME else path
    if path.name in (MODEL, SUPERNET, WHOLE) and is_run(path.parent):
        return path.parent
    return path.parent.parent if path.parent.name == EXPORTS and is_run(path.parent.parent) else None


def _default_path(model: str, resume: bool) -> Path:
    """A new folder under runs/ or, to resume, this model's newest that has a checkpoint."""
    name = re.sub(r"[^\w.]+", "_", model).strip("_.")[-60:] or "run"
    pattern = re.compile(re.escape(name) + r"-\d{8}-\d{6}(-\d+)?")
    if resume and (earlier := [path for path in RUNS.glob("*") if pattern.fullmatch(path.name)]):
        return max(
            earlier, key=lambda path: (has_checkpoint(path), path.name[: len(name) + 16], len(path.name), path.name)
        )
    stem, number = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    while True:
        path = RUNS / (stem if number == 1 else f"{stem}-{number}")
        with writing(path):
            RUNS.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                return path
        number += 1


@contextmanager
def locked(run: Path, wait: float = 0, advice: str = "Wait for it.") -> Iterator[None]:
    """Holds the folder's lock, which the trainer and `zoo export` share."""
    lock = FileLock(run / _LOCK)
    with writing(run):
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise InputError(f"{run} is in use by a run or an export that is still going. {advice}") from None
    try:
        yield
    finally:
        lock.release()


def _check_free(path: Path, resume: bool, table: str | None) -> None:
    """Raises unless all that a run would write over is its own, and is either resumed or has taken no step."""
    held = [
        name for name in _ENTRIES if os.path.lexists(path / name) and not (name == TABLE and is_table_of(path, table))
    ]
    if CHECKPOINTS in held and not any((path / CHECKPOINTS).glob("*")) and (path / CHECKPOINTS).is_dir():
        held.remove(CHECKPOINTS)
    results, steps = [name for name in held if name in _RESULTS], [step for step, _ in checkpoints_in(path)]
    if steps:
        logged = (path / METRICS).is_file() and (path / METRICS).stat().st_size
        if not resume and (any(steps) or results or logged):
            raise InputError(
                f"{path} holds another run ({held[0]}). Give --resume to continue it, or another --output."
            )
    elif results and is_run(path):
        raise InputError(f"{path} holds a result ({results[0]}) but no checkpoint to resume. Give another --output.")
    elif held and (results or not (path / STARTING).exists()):
        raise InputError(
            f"{path} has no checkpoint to resume, and a run would write over its {', '.join(held)}. "
            f"Move {'them' if len(held) > 1 else 'that'} away, or give another --output."
        )


@contextmanager
def claim(output: str | None, model: str, resume: bool, table: str | None = None) -> Iterator[Path]:
    """The folder to train in, locked against other runs. One made here goes again if nothing was written to it."""
    path = _default_path(model, resume) if output is None else Path(output).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"--output {path} is a file, not a folder")
    made, had_lock = output is None or not path.exists(), (path / _LOCK).exists()
    if had_lock and (path / _LOCK).stat().st_size and not has_checkpoint(path):  # Locking would empty it.
        raise InputError(f"a run would write over {path / _LOCK}. Move that away, or give another --output.")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with locked(path, _LOCK_WAIT, "Give another --output folder."):
        mine, free = lock_identity(path), False
        try:
            _check_free(path, resume, table)
            free = True
            yield path
        finally:
            with suppress(OSError):
                if not had_lock and lock_identity(path) == mine and not (free and has_checkpoint(path)):
                    (path / _LOCK).unlink(missing_ok=True)
                if made:
                    path.rmdir()
