"""The images that a model's weights have seen, in a file beside them, so that no later score counts those images.

The file holds each image's size and 8 bytes of its SHA-256, and no name or pixel.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import Data, Split
from zoo.data.copies import SEEN, describe
from zoo.data.division import Past
from zoo.data.identity import content_digest
from zoo.data.load import open_divided
from zoo.errors import InputError, naming
from zoo.models.own_names import PACKAGED
from zoo.pretrained.catalog import packaged_folder, packaged_weights
from zoo.pretrained.config import CONFIG_NAME
from zoo.pretrained.sources import read_config
from zoo.registry import REGISTRY
from zoo.runs import rosters
from zoo.runs.checkpoints import data_identity
from zoo.runs.config import open_config
from zoo.runs.folder import CHECKPOINTS, CONFIG, MODEL, is_run, run_around
from zoo.settings import Settings
from zoo.util.checks import one_line
from zoo.util.files import atomic_write
from zoo.util.schema import check_version

VERSION = 1
NAME = "seen.npz"
Warn = Callable[[str], None]


def share_of(data: Data, rank: int = 0, world_size: int = 1) -> np.ndarray:
    """This rank's part of the record of a model that was trained on `data`. It reads that part of the images."""
    mine = {name: replace(split, indices=split.indices[rank::world_size]) for name, split in data.drawn.items()}
    rows = describe([mine[name] for name in ("train", "arch") if name in mine], [mine["val"]])
    return rows if rank or data.seen is None else np.concatenate([rows, data.seen])


def _merged(records: Iterable[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(list(records))
    rows = rows[np.lexsort((~rows["trained"], rows["digest"]))]
    return rows[np.unique(rows["digest"], return_index=True)[1]]  # Once trained on, an image stays so.


def save(folder: Path, shares: Iterable[np.ndarray]) -> None:
    atomic_write(folder / NAME, lambda file: np.savez(file, version=VERSION, images=_merged(shares)))


def _read(path: Path) -> np.ndarray:
    with naming(path):
        try:
            with np.load(path, allow_pickle=False) as file:
                check_version(int(file["version"]), VERSION)
                return file["images"].astype(SEEN)
        except InputError:
            raise
        except Exception as error:  # A damaged archive raises anything.
            raise InputError(f"it is damaged ({one_line(error)}). Restore it, or remove it.") from None


def _from_run(run: Path, moved_to: str | None, warn: Warn) -> np.ndarray | None:
    """For a run with no record, as one that has not finished: from its data, which may have `moved_to` a new place."""
    settings, roster = open_config(run / CONFIG), rosters.load(run)
    known, past = roster.identity if roster else data_identity(run), Past(resumed=True, roster=roster)
    trained: list[Split] = []
    held_out: list[Split] = []
    for source in dict.fromkeys((settings.data, moved_to or settings.data)):
        with suppress(InputError):
            found = open_divided(source, settings.seed, settings.estimator is not None, True, past)
            if found.roster or known is None or content_digest(found.source) == known["content_digest"]:
                own = [split for name, split in found.drawn.items() if name in ("train", "arch")]
                return describe(own, [found.drawn["val"]])
            if roster:  # The data has changed since.
                left = roster.recognise(found.source)
                trained, held_out = trained + left["train"] + left["arch"], held_out + left["val"]
    if trained:
        return describe(trained, held_out)
    warn(f"the data of {run} has gone, so the images that it trained on cannot be kept out of this score")
    return None


def _beside(place: Path, name: str) -> tuple[Path | None, Path | None]:
    """A file beside the weights in a folder or file, or else in their run's model; and that run."""
    folder = Path(os.path.abspath(place if place.is_dir() else place.parent))
    run = folder.parent if folder.name == CHECKPOINTS and is_run(folder.parent) else run_around(folder)
    paths = [folder / name, run / MODEL / name] if run else [folder / name]
    if folder.name in PACKAGED and folder == packaged_folder(folder.name):  # They share one record.
        paths.append(folder.parent / name)
    return next(filter(Path.is_file, paths), None), run


def recorded(place: Path) -> np.ndarray | None:
    """The record of the weights in a folder or file. A run's supernet, exports and checkpoints share its model's."""
    return _read(path) if (path := _beside(place, NAME)[0]) else None


def of_weights(place: Path, data: str | None, warn: Warn) -> np.ndarray | None:
    """What those weights have seen, by their record or else by their run. None if they have neither."""
    path, run = _beside(place, NAME)
    return _read(path) if path else _from_run(run, data, warn) if run else None


def _start_of(settings: Settings, model: str) -> Path | None:
    """Where on this disk the weights lie that one of a run's models starts from."""
    if settings.pretrained and not settings.weights and (packaged := packaged_weights(model)):
        return packaged
    name = settings.weights or (None if settings.scratch or model in REGISTRY else model)
    path = os.path.expanduser((name or "").removeprefix("local-dir:"))
    return Path(path) if os.path.exists(path) else None


def past_of(settings: Settings, folder: Path, saved: dict[str, Any] | None, warn: Warn) -> Past:
    """For the run in `folder`, which resumes if `saved` is its checkpoint."""
    past, records = Past(), []
    for start in filter(None, (_start_of(settings, model) for model in settings.models)):
        config = _beside(start, CONFIG_NAME)[0] or start
        with suppress(InputError):  # Bare weights may lie beside any other file of that name.
            past = replace(past, pixel_range=past.pixel_range or read_config(config).pretrained_cfg.get("pixel_range"))
        records.append(of_weights(start, settings.data, warn))
    if known := [record for record in records if record is not None]:  # Any of the models may win.
        past = replace(past, seen=_merged(known))
    if not saved:
        return past
    if (roster := rosters.load(folder)) and saved["corrupt"]:
        roster = replace(roster, unreadable=roster.unreadable or min(saved["corrupt"]))
    return replace(past, resumed=True, roster=roster)
