"""Scores a trained model on labelled images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from zoo.data import Batch, Split
from zoo.data.dataset import Source, make_splits
from zoo.data.identity import identify
from zoo.data.load import crop_notice, open_source
from zoo.errors import InputError
from zoo.inference.classes import match
from zoo.inference.saved import Saved, context_for, differs, unverified
from zoo.runs import rosters
from zoo.runs.accuracy import Confusion, by_class, interval, majority_warning
from zoo.runs.checkpoints import data_identity
from zoo.runs.summary import Run
from zoo.settings import Settings
from zoo.training.context import Context
from zoo.training.scoring import Score, score_sums
from zoo.training.world import World

VERSION = 1
SPLITS = ("test", "val", "train", "all")
BATCH_SIZE = 64
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Selection:
    """The images to score, which are called `name`, and how to read them. `train` is the data's training split."""

    source: Source
    settings: Settings
    name: str
    splits: list[Split]
    train: Split | None

    def outputs(self, saved: Saved, warn: Warn) -> dict[int, int]:
        """The model's output for each class that has images here."""
        present, classes = (
            np.unique(np.concatenate([each.labels for each in self.splits])).tolist(),
            self.source.classes,
        )
        return dict(zip(present, match([classes[i] for i in present], classes, saved.model, warn), strict=True))

    def same_as(self, other: "Selection") -> bool:
        mine, theirs = ([(s.indices.tobytes(), s.labels.tobytes()) for s in each.splits] for each in (self, other))
        return self.source.name == other.source.name and mine == theirs


def open_run_data(run: Run | None, data: str | None, skip_corrupt: bool) -> Source:
    source = _open(run, data, skip_corrupt)
    return roster.matched(source) if run and (roster := rosters.load(run.folder)) else source


def _open(run: Run | None, data: str | None, skip_corrupt: bool) -> Source:
    if data is not None:
        return open_source(data, skip_corrupt)
    if run is None:
        raise InputError("give labelled images with --data: only a model inside its run's folder has its own")
    try:
        return open_source(run.settings.data or "sample", skip_corrupt)
    except InputError as error:
        raise InputError(f"the run's own data cannot be opened. If it has moved, give --data. ({error})") from None


def _is_own(run: Run, source: Source, given: bool, warn: Warn) -> bool:
    if source.divide:  # The run's roster has vouched for it.
        return True
    known = data_identity(run.folder)
    shape = [(known or {}).get(key, 0) for key in ("channels", "image_size")]  # The model decides these, not the data.
    try:
        splits = make_splits(source, run.settings.seed, run.searched) if len(source.train.labels) else None
    except InputError:
        splits = None
    change = differs(run, identify(source, splits, *shape), known) if splits else "it is too small to train on"
    if change and not given:
        raise InputError(f"{source.name} has changed since the run: {change}. To score it anyway, give it as --data.")
    if change and splits and source.name == run.summary["data"]:
        warn(f"{source.name} is not as the run had it ({change}), so some images scored may have been trained on")
    if not change and known is None:
        warn(unverified(run))
    return not change


def _choose(source: Source, name: str | None, seed: int | None, search: bool) -> tuple[str, list[Split], Split | None]:
    """With a `seed`, the splits are those of a run with that seed. With none, they are the data's own."""
    stores = {"test": source.test, "val": source.val, "train": source.train}
    splits = {k: Split(k, s, np.arange(len(s.labels))) for k, s in stores.items() if s and len(s.labels)}
    if name == "all" or (name is None and seed is None and list(splits) == ["train"]):
        return "all", list(splits.values()), splits.get("train")
    if seed is not None and "train" in splits:
        splits = make_splits(source, seed, search)
    name = name or next(each for each in SPLITS if each in splits)
    if name not in splits:
        held = " --seed holds one out, as training with that seed did." * (name == "val" and "train" in splits)
        raise InputError(f"{source.name} has no {name} split, only {', '.join(sorted(splits))}.{held}")
    return name, [splits[name]], splits.get("train")


def select(
    folder: Path | None, flags: dict[str, Any], split: str | None, warn: Warn, hold_out: bool = False
) -> Selection:
    """The images of the run in `folder`, or of --data. `flags` are checked settings: data, seed, skip_corrupt and
    batch_size. With `hold_out`, data that has only training images is split, as training would split it.
    """
    run = Run.open(folder) if folder else None
    skip_corrupt = flags.get("skip_corrupt") or bool(run and run.settings.skip_corrupt)
    source = open_run_data(run, flags.get("data"), skip_corrupt)
    for note in source.notes if flags.get("data", run and run.settings.data) not in (None, "sample") else ():
        warn(note)
    seed: int | None
    if run and _is_own(run, source, "data" in flags, warn):
        settings, seed, search = replace(run.settings, skip_corrupt=skip_corrupt), run.settings.seed, run.searched
        if flags.get("seed", seed) != seed:
            warn(f"the run's seed was {seed}, so the images that --seed {flags['seed']} holds out were trained on")
    else:
        batch_size = run.settings.batch_size // run.settings.accumulate if run else BATCH_SIZE
        settings = Settings(batch_size=batch_size, amp="off", skip_corrupt=flags.get("skip_corrupt", False))
        seed, search = 0 if hold_out and source.val is None and source.test is None else None, False
    if "batch_size" in flags:
        settings = replace(settings, batch_size=flags["batch_size"], accumulate=1)
    return Selection(source, settings, *_choose(source, split, flags.get("seed", seed), search))


def _batches(context: Context, splits: Sequence[Split]) -> Iterator[Batch]:
    with tqdm(total=sum(map(len, splits)), unit="image", leave=False, disable=None) as bar:
        for batch in (batch for split in splits for batch in context.scoring(split)):
            bar.update(len(batch.labels) + len(batch.skipped))
            yield batch


def evaluate(saved: Saved, images: Selection, world: World, warn: Warn) -> dict[str, Any]:
    """What `zoo evaluate --json` prints."""
    source, first, places = images.source, images.splits[0], images.outputs(saved, warn)
    outputs = torch.zeros(len(source.classes), dtype=torch.int64)
    outputs[list(places)] = torch.tensor(list(places.values()))
    context, confusion = context_for(saved.model, images.settings, world, first), Confusion()
    if notice := crop_notice(first.store, context.data.framing):
        warn(notice)
    sums = score_sums(context, saved.model, _batches(context, images.splits), outputs.to(world.device), confusion)
    score = Score.of(sums, first)
    if skipped := sorted(context.corrupt):
        warn(f"skipped {len(skipped):,} unreadable images, such as {skipped[0]}")
    classes = by_class(confusion, {output: source.classes[label] for label, output in places.items()})
    if warning := majority_warning(score.accuracy, classes, images.settings.balance_classes):
        warn(f"{saved.name}: {warning}")
    return {
        "version": VERSION,
        "model": saved.name,
        "data": source.name,
        "split": images.name,
        "images": score.images,
        "classes": len(places),
        "top1": score.accuracy,
        "top5": sums[3].item() / score.images,
        "loss": score.loss if np.isfinite(score.loss) else None,
        "skipped_files": skipped,
        "top1_interval": interval(score.accuracy, score.images),
    } | classes


def scored_on(found: dict[str, Any]) -> str:
    images = f"all {found['images']:,}" if found["split"] == "all" else f"{found['images']:,} {found['split']}"
    return f"{images} images of {found['data']}"
