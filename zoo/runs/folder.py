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
REPORT, FRONT = "report.html", "front.json"
MODEL, SUPERNET, CHECKPOINTS, EXPORTS = "model", "supernet", "checkpoints", "exports"
_ENTRIES = (CONFIG, SUMMARY, METRICS, TABLE, REPORT, MODEL, SUPERNET, CHECKPOINTS)
_LOCK = ".lock"
_LOCK_WAIT = 3  # Seconds for the processes of a run that was just killed to go.


def is_run(path: Path) -> bool:
    holds = [os.path.isfile(path / name) for name in (CONFIG, SUMMARY, METRICS, CONFIG_NAME)]
    return holds[0] and (holds[1] or holds[2]) and not holds[3]


def is_finished(run: Path) -> bool:
    return (run / SUMMARY).exists()


def has_checkpoint(run: Path) -> bool:
    return any((run / CHECKPOINTS).glob("step-*"))


def run_around(path: Path) -> Path | None:
    """The run whose model, supernet or export this folder or config file is."""
    path = Path(os.path.abspath(path))
    path = path.parent if path.name == CONFIG_NAME else path
    if path.name in (MODEL, SUPERNET) and is_run(path.parent):
        return path.parent
    return path.parent.parent if path.parent.name == EXPORTS and is_run(path.parent.parent) else None


def _default_path(model: str, resume: bool) -> Path:
    """A new folder under runs/ or, to resume, this model's newest."""
    name = re.sub(r"[^\w.]+", "_", model).strip("_.")[-60:] or "run"
    pattern = re.compile(re.escape(name) + r"-\d{8}-\d{6}(-\d+)?")
    if resume and (earlier := [path for path in RUNS.glob("*") if pattern.fullmatch(path.name)]):
        return max(earlier, key=lambda path: (path.name[: len(name) + 16], len(path.name), path.name))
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


@contextmanager
def claim(output: str | None, model: str, resume: bool) -> Iterator[Path]:
    """The folder to train in, locked against other runs. One made here goes again if nothing was written to it."""
    path = _default_path(model, resume) if output is None else Path(output).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"--output {path} is a file, not a folder")
    made, had_lock = output is None or not path.exists(), (path / _LOCK).exists()
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with locked(path, _LOCK_WAIT, "Give another --output folder."):
        held = [name for name in _ENTRIES if (path / name).exists()]
        try:
            if held and not resume:
                raise InputError(
                    f"{path} holds another run ({held[0]}). Give --resume to continue it, or another --output."
                )
            for name in {SUMMARY, MODEL, SUPERNET}.intersection(held) if not has_checkpoint(path) else ():
                raise InputError(f"{path} holds a result ({name}) but no checkpoint to resume. Give another --output.")
            held = []
            yield path
        finally:
            with suppress(OSError):
                if not had_lock and (held or not any((path / name).exists() for name in _ENTRIES)):
                    (path / _LOCK).unlink(missing_ok=True)
                if made:
                    path.rmdir()
