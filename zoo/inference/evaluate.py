"""Scores a trained model on labelled images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from zoo.data import Batch, Data, Split, load_data
from zoo.data.copies import familiarity
from zoo.data.dataset import TRAINED, Source, make_splits, whole
from zoo.data.division import Division, Past
from zoo.data.identity import difference, identify
from zoo.data.load import open_divided, open_source
from zoo.errors import InputError
from zoo.inference.classes import match
from zoo.inference.exits import Tally
from zoo.inference.saved import Saved, context_for, warn_of_misfits
from zoo.pretrained.catalog import packaged_weights
from zoo.runs import rosters, seen
from zoo.runs.accuracy import Confusion, by_class, interval, majority_warning
from zoo.runs.checkpoints import data_identity
from zoo.runs.folder import MODEL
from zoo.runs.summary import Run
from zoo.settings import Settings
from zoo.training.context import Context
from zoo.training.scoring import Score, score_sums
from zoo.training.world import World
from zoo.util.checks import some

VERSION = 1
BATCH_SIZE = 64
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Selection:
    """The images to score, which are called `name`, and how to read them. `train` and `val` are the data's.

    `run` is the folder of the run whose own splits these are. `only_new` is off where training images were asked for.
    """

    source: Source
    settings: Settings
    name: str
    splits: list[Split]
    train: Split | None
    val: Split | None
    run: Path | None = None
    only_new: bool = True
    given: str | None = None  # --data

    def new_to(self, saved: Saved, warn: Warn) -> "Selection":
        """Without the images whose bytes the model was trained on."""
        place = saved.place or packaged_weights(saved.name)
        if not self.only_new or place is None:
            return self
        own = self.run is not None and self.run == saved.run  # Its own training images are left out already.
        known = seen.recorded(place) if own else seen.of_weights(place, self.given, warn)
        splits = [replace(each, indices=each.indices[familiarity(each, known) != TRAINED]) for each in self.splits]
        before, after = (sum(map(len, each)) for each in (self.splits, splits))
        if not after:
            raise InputError(
                f"{saved.name} was trained on all {before:,} of these images, so a score on them would be too high. "
                "Give other --data or, to score them all the same, --split all."
            )
        if after < before:
            warn(f"left out {before - after:,} of {before:,} images: {saved.name} was trained on the same bytes")
        return replace(self, splits=[each for each in splits if len(each)], only_new=False)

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


def _past(run: Run) -> Past:
    return Past(seen.recorded(run.folder / MODEL), resumed=True, roster=rosters.load(run.folder))


def _change(run: Run, past: Past, identity: dict[str, Any], warn: Warn) -> str | None:
    """How data differs from the run's, in words. With no roster or checkpoint left, only the summary can tell."""
    if known := past.roster.identity if past.roster else data_identity(run.folder):
        identity = identity | {key: known.get(key) for key in ("channels", "image_size")}  # The model decides these.
        return None if known == identity else difference(known, identity)
    if (classes := run.summary["classes"]) != identity["classes"]:
        return f"the run's classes are {some(map(repr, classes))}, and these {some(map(repr, identity['classes']))}"
    split, scored = run.summary["eval_split"], run.summary["eval_images"]
    if not scored <= (count := identity[f"{split}_images"]) <= scored + run.summary.get("skipped_files", 0):
        return f"the run scored {scored:,} {split} images, and this has {count:,}"
    warn(f"{run.folder} has no checkpoint left, so its data is known only by its classes and its number of images")
    return None


def _unopened(error: InputError) -> InputError:
    return InputError(f"the run's own data cannot be opened. If it has moved, give --data. ({error})")


def run_data(run: Run, cfg: Mapping[str, Any], moved_to: str | None, warn: Warn) -> Data:
    """The data that a run trained on, in its splits, prepared as the `pretrained_cfg` of one of its models says."""
    settings, past, (channels, _, size) = run.settings, _past(run), cfg["input_size"]
    options = {"seed": settings.seed, "skip_corrupt": settings.skip_corrupt, "channels": channels, "past": past}
    try:
        data = load_data(moved_to or settings.data, image_size=size, search=run.searched, **options)
    except InputError as error:
        raise error if moved_to else _unopened(error) from None
    if change := _change(run, past, data.identity, warn):
        raise InputError(f"{data.name} is not the data that the search ran on: {change}. Give that data as --data.")
    own: dict[str, Any] = {"pixel_range": cfg.get("pixel_range"), "crop_mode": cfg.get("crop_mode") or "center"}
    own["whole_images"] = cfg.get("crop_pct") == 1
    return replace(data, mean=tuple(cfg["mean"]), std=tuple(cfg["std"]), **own)


def _run_division(run: Run, data: str | None, skip_corrupt: bool, warn: Warn) -> Division | None:
    """The run's own splits. None if --data is other data."""
    past = _past(run)
    try:
        found = open_divided(data or run.settings.data, run.settings.seed, run.searched, skip_corrupt, past)
    except InputError as error:
        if data is None:
            raise _unopened(error) from None
        return None
    change = None if found.roster else _change(run, past, identify(found.source, found.drawn, 0, 0), warn)
    if change and data is None:
        raise InputError(f"{found.source.name} has changed since the run: {change}. To score it, give it as --data.")
    return None if change else found


def select(
    folder: Path | None, flags: dict[str, Any], name: str | None, warn: Warn, hold_out: bool = False
) -> Selection:
    """The split `name` of the run in `folder`, or of --data. `flags` are checked settings: data, seed, skip_corrupt
    and batch_size. With `hold_out`, data that has no val images gets some, as in training.
    """
    run, data = Run.open(folder) if folder else None, flags.get("data")
    if run is None and data is None:
        raise InputError("give labelled images with --data: only a model inside its run's folder has its own")
    skip_corrupt = flags.get("skip_corrupt") or bool(run and run.settings.skip_corrupt)
    division = _run_division(run, data, skip_corrupt, warn) if run else None
    source = division.source if division else open_source(str(data), skip_corrupt)
    stores = {"test": source.test, "val": source.val, "train": source.train}
    splits = as_stored = {key: whole(key, store) for key, store in stores.items() if store and len(store.labels)}
    seed, notes = flags.get("seed", 0 if hold_out else None), source.notes
    if own := run and division and flags.get("seed", run.settings.seed) == run.settings.seed:
        assert run and division
        settings, splits, notes = run.settings, division.splits, (*notes, *division.notes)
    else:
        settings = Settings(
            batch_size=run.settings.batch_size // run.settings.accumulate if run else BATCH_SIZE, amp="off"
        )
        splits = make_splits(source, seed, False) if seed is not None and "train" in splits else splits
    for note in notes if (data or (run and run.settings.data)) not in (None, "sample") else ():
        warn(note)
    settings = replace(settings, skip_corrupt=skip_corrupt)
    if "batch_size" in flags:
        settings = replace(settings, batch_size=flags["batch_size"], accumulate=1)
    only_new, name = (
        name not in ("train", "all"),
        name or next((key for key in ("test", "val") if key in splits), "all"),
    )
    if name != "all" and name not in splits:
        held = " --seed holds one out, as training with that seed did." * (name == "val" and "train" in splits)
        raise InputError(f"{source.name} has no {name} split, only {', '.join(sorted(splits))}.{held}")
    chosen = list(as_stored.values()) if name == "all" else [splits[name]]
    return Selection(
        source, settings, name, chosen, splits.get("train"), splits.get("val"), folder if own else None, only_new, data
    )


def _batches(context: Context, splits: Sequence[Split]) -> Iterator[Batch]:
    with tqdm(total=sum(map(len, splits)), unit="image", leave=False, disable=None) as bar:
        for batch in (batch for split in splits for batch in context.scoring(split)):
            bar.update(len(batch.labels) + len(batch.skipped))
            yield batch


def evaluate(saved: Saved, images: Selection, world: World, warn: Warn, tally: Tally | None = None) -> dict[str, Any]:
    """What `zoo evaluate --json` prints. A `tally` of the model is left with the images' exits."""
    images, tally = images.new_to(saved, warn), tally or Tally(saved.model)
    source, first, places = images.source, images.splits[0], images.outputs(saved, warn)
    outputs = torch.zeros(len(source.classes), dtype=torch.int64)
    outputs[list(places)] = torch.tensor(list(places.values()))
    context, confusion = context_for(saved.model, images.settings, world, first), Confusion()
    warn_of_misfits(context.data, warn)
    sums = score_sums(context, tally, _batches(context, images.splits), outputs.to(world.device), confusion)
    score = Score.of(sums, first)
    if skipped := sorted(context.corrupt):
        warn(f"skipped {len(skipped):,} unreadable images, such as {skipped[0]}")
    classes = by_class(confusion, {output: source.classes[label] for label, output in places.items()})
    if warning := majority_warning(score.accuracy, classes, images.settings.balance_classes):
        warn(f"{saved.name}: {warning}")
    return (
        {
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
        }
        | classes
        | tally.figures()
    )


def scored_on(found: dict[str, Any]) -> str:
    images = f"all {found['images']:,}" if found["split"] == "all" else f"{found['images']:,} {found['split']}"
    return f"{images} images of {found['data']}"
