"""Divides a data set so that no score counts an image whose bytes were trained on, in this run or an earlier one."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from zoo.data.copies import describe, familiarity, twins
from zoo.data.dataset import TRAINED, Source, Split, make_splits, whole
from zoo.data.depth import PixelRange
from zoo.data.roster import Roster
from zoo.errors import InputError


@dataclass(frozen=True)
class Past:
    """What came before a run opened its data: the weights that it starts from, and its own earlier launches."""

    seen: np.ndarray | None = None  # A `SEEN` row for each image that the weights know.
    pixel_range: PixelRange | None = None  # The weights' own.
    resumed: bool = False
    roster: Roster | None = None


@dataclass(frozen=True)
class Division:
    """`splits` are those to use, and `drawn` the same before copies were `left_out` of val and test.

    `source` is the data without the splits that are not used. `roster` is the one that divided it, if any did.
    """

    source: Source
    drawn: dict[str, Split]
    splits: dict[str, Split]
    left_out: dict[str, int]
    notes: list[str]
    roster: Roster | None = None


def _without(split: Split, mask: np.ndarray) -> Split:
    return replace(split, indices=split.indices[~mask])


def _copies(splits: dict[str, Split], seen: np.ndarray | None) -> dict[str, np.ndarray]:
    """For val and test, which images are not new. A test image that chose the model in val is not new either."""
    scored = {name: splits[name] for name in ("val", "test") if name in splits}
    trained = [splits[name] for name in ("train", "arch") if name in splits]
    masks = dict(zip(scored, twins(list(scored.values()), trained), strict=False))
    if "test" in masks:
        masks["test"] |= twins([scored["test"]], [scored["val"]])[0]
    return {name: mask | (familiarity(scored[name], seen) == TRAINED) for name, mask in masks.items()}


def _held_out_with_copies(splits: dict[str, Split], notes: list[str]) -> dict[str, Split]:
    """An image that is held out takes its copies out of training, as long as each class keeps an image there."""
    names = [name for name in ("train", "arch") if name in splits]
    masks = dict(zip(names, twins([splits[name] for name in names], [splits["val"]]), strict=False))
    labels = splits["train"].labels
    masks["train"] &= np.isin(labels, labels[~masks["train"]])
    masks = {name: mask for name, mask in masks.items() if not mask.all()}
    if count := sum(int(mask.sum()) for mask in masks.values()):
        notes.append(f"Left out {count:,} training image(s) that are copies of the held-out val images.")
    return splits | {name: _without(splits[name], mask) for name, mask in masks.items()}


def _draw(source: Source, seed: int, search: bool, seen: np.ndarray | None, notes: list[str]) -> dict[str, Split]:
    if source.val is not None:
        return make_splits(source, seed, search)
    known = familiarity(images := whole("train", source.train), seen)
    if trained := np.sum(known == TRAINED):
        notes.append(f"The weights were trained on {trained:,} of these images, so val holds only others.")
    splits = _held_out_with_copies(make_splits(source, seed, search, known if trained else None), notes)
    few = replace(splits["val"], indices=splits["val"].indices[:16])
    if twins([few], [splits["train"]])[0].all():  # Some class is one image, again and again.
        _, places, counts = np.unique(describe([images], [])["digest"], return_inverse=True, return_counts=True)
        with suppress(InputError):
            return make_splits(source, seed, search, np.where(counts[places] > 1, TRAINED, known))
    return splits


def divide(source: Source, seed: int, search: bool, past: Past) -> Division:
    notes: list[str] = []
    if past.roster and (restored := past.roster.restore(source, notes)):
        (source, drawn), roster = restored, past.roster
    else:
        drawn = make_splits(source, seed, search) if past.resumed else _draw(source, seed, search, past.seen, notes)
        roster = None
    copies = _copies(drawn, past.seen)
    if copies["val"].all() and not past.resumed:
        if source.val is None:
            raise InputError(
                f"each image that {source.name} could hold out is a copy of one that is trained on, so no score would "
                "mean anything. Add images that differ."
            )
        others, count = divide(replace(source, val=None), seed, search, past), len(drawn["val"])
        note = f"Left out all {count:,} val images: the same bytes are trained on. Others are held out instead."
        return replace(others, notes=[note, *others.notes], left_out=others.left_out | {"val": count})
    if copies["val"].all():  # The run has begun on these, and must have some to select by.
        del copies["val"]
        notes.append("Each val image is a copy of one that is trained on. Start a new run for a score that is true.")
    splits, left_out = dict(drawn), {name: int(mask.sum()) for name, mask in copies.items() if mask.any()}
    for name, count in left_out.items():
        splits[name], fate = _without(drawn[name], copies[name]), " or validated on" * (name == "test")
        notes.append(
            f"Left out {count:,} of the {len(drawn[name]):,} {name} images: copies of images trained{fate or ' on'}."
        )
    return Division(
        source, drawn, {name: split for name, split in splits.items() if len(split)}, left_out, notes, roster
    )
