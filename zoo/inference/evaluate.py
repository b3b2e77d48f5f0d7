"""Scores a trained model on labelled images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from zoo.data import Batch, Split
from zoo.data.dataset import Source, make_splits
from zoo.data.identity import identify
from zoo.data.load import open_source
from zoo.errors import InputError
from zoo.inference.classes import match
from zoo.inference.saved import Saved, context_for, differs, one_process, open_classifier, unverified
from zoo.runs.checkpoints import data_identity
from zoo.runs.summary import Run
from zoo.settings import Settings
from zoo.training.context import Context
from zoo.training.scoring import Score, score_sums

VERSION = 1
SPLITS = ("test", "val", "train", "all")
BATCH_SIZE = 64
Warn = Callable[[str], None]


def open_run_data(run: Run | None, data: str | None, skip_corrupt: bool) -> Source:
    if data is not None:
        return open_source(data, skip_corrupt)
    if run is None:
        raise InputError("give the images to score with --data: only a model inside its run's folder has its own")
    try:
        return open_source(run.settings.data or "sample", skip_corrupt)
    except InputError as error:
        raise InputError(f"the run's own data cannot be opened. If it has moved, give --data. ({error})") from None


def _is_own(run: Run, source: Source, saved: Saved, given: bool, warn: Warn) -> bool:
    channels, _, size = saved.model.pretrained_cfg["input_size"]
    known = data_identity(run.folder)
    try:
        splits = make_splits(source, run.settings.seed, run.searched) if len(source.train.labels) else None
    except InputError:
        splits = None
    change = differs(run, identify(source, splits, channels, size), known) if splits else "it is too small to train on"
    if change and not given:
        raise InputError(f"{source.name} has changed since the run: {change}. To score it anyway, give it as --data.")
    if change and splits and source.name == run.summary["data"]:
        warn(f"{source.name} is not as the run had it ({change}), so some images scored may have been trained on")
    if not change and known is None:
        warn(unverified(run))
    return not change


def _choose(source: Source, name: str | None, seed: int | None, search: bool) -> tuple[str, list[Split]]:
    """With a `seed`, the splits are those of a run with that seed. With none, they are the data's own."""
    stores = {"test": source.test, "val": source.val, "train": source.train}
    splits = {k: Split(k, s, np.arange(len(s.labels))) for k, s in stores.items() if s and len(s.labels)}
    if name == "all" or (name is None and seed is None and list(splits) == ["train"]):
        return "all", list(splits.values())
    if seed is not None and "train" in splits:
        splits = make_splits(source, seed, search)
    name = name or next(each for each in SPLITS if each in splits)
    if name not in splits:
        held = " --seed holds one out, as training with that seed did." * (name == "val" and "train" in splits)
        raise InputError(f"{source.name} has no {name} split, only {', '.join(sorted(splits))}.{held}")
    return name, [splits[name]]


def _batches(context: Context, splits: Sequence[Split]) -> Iterator[Batch]:
    with tqdm(total=sum(map(len, splits)), unit="image", leave=False, disable=None) as bar:
        for batch in (batch for split in splits for batch in context.scoring(split)):
            bar.update(len(batch.labels) + len(batch.skipped))
            yield batch


def evaluate(name: str, flags: dict[str, Any], split: str | None, warn: Warn) -> dict[str, Any]:
    """`flags` are checked settings: data, pretrained, seed, skip_corrupt, batch_size and device."""
    world = one_process(flags.get("device", "auto"))
    saved = open_classifier(name, flags.get("pretrained", False))
    run = Run.open(saved.run) if saved.run else None
    skip_corrupt = flags.get("skip_corrupt") or bool(run and run.settings.skip_corrupt)
    source = open_run_data(run, flags.get("data"), skip_corrupt)
    for note in source.notes if flags.get("data", run and run.settings.data) not in (None, "sample") else ():
        warn(note)
    if run and _is_own(run, source, saved, "data" in flags, warn):
        settings, seed, search = replace(run.settings, skip_corrupt=skip_corrupt), run.settings.seed, run.searched
        if flags.get("seed", seed) != seed:
            warn(f"the run's seed was {seed}, so the images that --seed {flags['seed']} holds out were trained on")
    else:
        batch_size = run.settings.batch_size // run.settings.accumulate if run else BATCH_SIZE
        settings = Settings(batch_size=batch_size, amp="off", skip_corrupt=flags.get("skip_corrupt", False))
        seed, search = None, False
    if "batch_size" in flags:
        settings = replace(settings, batch_size=flags["batch_size"], accumulate=1)
    split, splits = _choose(source, split, flags.get("seed", seed), search)
    present = np.unique(np.concatenate([each.labels for each in splits])).tolist()
    outputs = torch.zeros(len(source.classes), dtype=torch.int64)
    outputs[present] = torch.tensor(match([source.classes[i] for i in present], source.classes, saved.model, warn))
    context = context_for(saved.model, settings, world, splits[0])
    sums = score_sums(context, saved.model, _batches(context, splits), outputs.to(world.device))
    score = Score.of(sums, splits[0])
    if skipped := sorted(context.corrupt):
        warn(f"skipped {len(skipped):,} unreadable images, such as {skipped[0]}")
    return {
        "version": VERSION,
        "model": name,
        "data": source.name,
        "split": split,
        "images": score.images,
        "classes": len(present),
        "top1": score.accuracy,
        "top5": sums[3].item() / score.images,
        "loss": score.loss if np.isfinite(score.loss) else None,
        "skipped_files": skipped,
    }
