"""A data set as a reader finds it (`Source`), the images held out of it, and how the trainer sees it (`Data`)."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.data.augment import Framing
from zoo.data.stores import Store
from zoo.errors import InputError

MAX_HELD_OUT = 50_000


@dataclass(frozen=True)
class Source:
    """The data's own splits, before anything is held out."""

    name: str
    classes: tuple[str, ...]
    train: Store
    val: Store | None = None
    test: Store | None = None
    flip: bool = True
    notes: tuple[str, ...] = ()
    held_out: int | None = None  # images in each held-out split, where the usual share is not wanted
    divide: "Callable[[int, bool], dict[str, Split]] | None" = None  # in place of `make_splits`; see `Roster`


@dataclass(frozen=True, eq=False)
class Split:
    """Some of a store's images."""

    name: str
    store: Store = field(repr=False)
    indices: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.store.labels[self.indices]


@dataclass(frozen=True)
class Data:
    """Disjoint splits, and what a model must know of their images. `mean` and `std` are on a scale of 0 to 1."""

    name: str
    classes: tuple[str, ...]
    channels: int
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    notice: str | None
    identity: dict[str, Any] = field(repr=False)
    train: Split
    arch: Split | None
    val: Split
    test: Split | None
    flip: bool = True
    skip_corrupt: bool = False
    framing: Framing | None = None  # a trained model's own crop, in place of evaluation's

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == self.channels or min(self.std) <= 0:
            raise InputError(
                f"mean {self.mean} and std {self.std} do not fit images of {self.channels} channel(s). "
                "Give one value of each for every channel, with std above 0."
            )


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A private generator for each use, so that any draw can be made without making those before it."""
    key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))


def make_splits(source: Source, seed: int, search: bool) -> dict[str, Split]:
    """`train` and `val`, `arch` for a search, and `test` where the data has one."""
    if source.divide:
        return source.divide(seed, search)
    wanted = ["val"] * (source.val is None) + ["arch"] * search
    labels = source.train.labels
    spare = _spare_images(labels, generator(seed, "hold out"))
    if len(spare) < len(wanted):
        raise InputError(
            f"{source.name} has only {len(labels)} training images in {len(source.classes)} classes: too few to keep "
            f"one of each class and hold out {' and '.join(wanted)} images. Add at least {len(wanted) - len(spare)}."
        )
    # The count does not depend on `search`, so a search and the retraining of its result share their val images.
    usual = min(max(len(labels) // 10, len(source.classes)), MAX_HELD_OUT)
    count = source.held_out or max(1, min(usual, len(spare) // 2))
    splits, kept = {}, np.ones(len(labels), bool)
    for number, name in enumerate(wanted):
        indices = np.sort(spare[number * count : (number + 1) * count])
        kept[indices] = False
        splits[name] = Split(name, source.train, indices)
    splits["train"] = Split("train", source.train, np.flatnonzero(kept))
    own: dict[str, Store | None] = {"val": source.val, "test": source.test}
    return splits | {name: Split(name, store, np.arange(len(store.labels))) for name, store in own.items() if store}


def _spare_images(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All but one image of each class, in a random order in which any stretch has the classes in proportion."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    classes = labels[by_class]
    place = np.arange(len(labels)) - (np.cumsum(counts) - counts)[classes]
    order = np.lexsort((rng.permutation(len(counts))[classes], (place + 0.5) / counts[classes]))
    return by_class[order[(place < counts[classes] - 1)[order]]]
