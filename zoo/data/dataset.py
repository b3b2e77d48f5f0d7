"""A data set as a reader finds it (`Source`), the images held out of it, and how the trainer sees it (`Data`)."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.data.augment import SMALL, Framing, centre_share
from zoo.data.depth import PixelRange
from zoo.data.stores import Store
from zoo.errors import InputError, naming
from zoo.util.checks import some

MAX_HELD_OUT = 50_000
SPLITS = ("train", "arch", "val", "test")
HELD_OUT, NEW, TRAINED = range(3)  # What a model's weights know of an image.
_MOST_NAMES = 50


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


def whole(name: str, store: Store) -> Split:
    return Split(name, store, np.arange(len(store.labels)))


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
    crop_mode: str = "center"  # or "squash", which stretches long images to a square
    whole_images: bool = False  # whether large images too are used whole, as small ones are
    pixel_range: PixelRange | None = None  # the values of black and white in images deeper than 8 bits
    left_out: dict[str, int] = field(default_factory=dict)  # how many val and test images were copies
    drawn: dict[str, Split] = field(default_factory=dict, repr=False)  # the splits with those copies still in them
    seen: np.ndarray | None = field(default=None, repr=False)  # the images that the starting weights know
    identity_now: dict[str, Any] = field(default_factory=dict, repr=False)  # of the files as they are on this disk

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == self.channels or min(self.std) <= 0:
            raise InputError(
                f"mean {self.mean} and std {self.std} do not fit images of {self.channels} channel(s). "
                "Give one value of each for every channel, with std above 0."
            )

    @property
    def shifts(self) -> bool:
        """Whether an image is used whole and shifted in training, and not cropped."""
        return self.whole_images or self.image_size <= SMALL

    @property
    def _share(self) -> float:
        return 1.0 if self.shifts else centre_share(self.image_size)

    @property
    def crop(self) -> Framing:
        """How an image is framed for evaluation."""
        return self.framing or Framing(self.image_size, self.image_size, self._share, mode=self.crop_mode)

    def describe(self) -> list[str]:
        """The lines that a run prints before it trains, so that a misread data set shows at once."""
        splits = (self.train, self.arch, self.val, self.test)
        sizes = ", ".join(f"{len(split):,} {split.name}" for split in splits if split)
        scale = " Values from {:.6g} to {:.6g} span black to white.".format(*self.pixel_range or (0, 0))
        return [
            f"Data: {self.name}, {len(self.classes)} classes, {self.image_size} px; {sizes} images."
            + scale * bool(self.pixel_range),
            f"Classes: {some((repr(name) if ',' in name else name for name in self.classes), _MOST_NAMES)}",
        ]

    def preprocessing(self) -> dict[str, Any]:
        """What a model trained on this data keeps in its `pretrained_cfg`, where the commands and exports find it."""
        return {
            "label_names": list(self.classes),
            "input_size": (self.channels, self.image_size, self.image_size),
            "mean": self.mean,
            "std": self.std,
            "crop_pct": self._share,
            "crop_mode": self.crop_mode,
            "interpolation": "bilinear",
            "pixel_range": self.pixel_range,
        }


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A private generator for each use, so that any draw can be made without making those before it."""
    key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))


def make_splits(source: Source, seed: int, search: bool, known: np.ndarray | None = None) -> dict[str, Split]:
    """`train` and `val`, `arch` for a search, and `test` where the data has one. `known` is as in `hold_out`."""
    wanted, labels = ["val"] * (source.val is None) + ["arch"] * search, source.train.labels
    with naming(source.name):
        held = hold_out(labels, len(source.classes), wanted, seed, source.held_out, known)
    held["train"] = np.setdiff1d(np.arange(len(labels)), np.concatenate([np.zeros(0, np.int64), *held.values()]))
    own: dict[str, Store | None] = {"val": source.val, "test": source.test}
    splits = {name: Split(name, source.train, indices) for name, indices in held.items()}
    return splits | {name: whole(name, store) for name, store in own.items() if store}


def hold_out(
    labels: np.ndarray,
    classes: int,
    wanted: list[str],
    seed: int,
    count: int | None = None,
    known: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The positions of each wanted split's images.

    `known` says what the weights know of each image. Then val keeps those that were held out, and takes none that
    were trained on.
    """
    spare = _spare_images(labels, generator(seed, "hold out"), known)
    if len(spare) < len(wanted):
        raise InputError(
            f"it has only {len(labels)} training images in {classes} classes: too few to keep "
            f"one of each class and hold out {' and '.join(wanted)} images. Add at least {len(wanted) - len(spare)}."
        )
    # The count does not depend on the search, so a search and the retraining of its result share their val images.
    count = count or max(1, min(max(len(labels) // 10, classes), MAX_HELD_OUT, len(spare) // 2))
    held = {}
    for name in wanted:
        taken = spare[:count]
        if name == "val" and known is not None:
            before, new = (spare[known[spare] == kind] for kind in (HELD_OUT, NEW))
            taken = np.concatenate([before, new[: max(0, count - len(before))]])
        if not len(taken):
            raise InputError(
                f"the weights were trained on all the images that could be held out as {name}, so a score on them "
                "would be too high. Add new images or a val folder, or give --scratch to train from fresh weights."
            )
        held[name], spare = np.sort(taken), spare[~np.isin(spare, taken)]
    return held


def _spare_images(labels: np.ndarray, rng: np.random.Generator, known: np.ndarray | None) -> np.ndarray:
    """All but one image of each class, in a random order in which any stretch has the classes in proportion."""
    shuffled = rng.permutation(len(labels))
    if known is not None:  # The one that stays is then the one that the weights know best.
        shuffled = shuffled[np.argsort(known[shuffled], kind="stable")]
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    classes = labels[by_class]
    place = np.arange(len(labels)) - (np.cumsum(counts) - counts)[classes]
    order = np.lexsort((rng.permutation(len(counts))[classes], (place + 0.5) / counts[classes]))
    return by_class[order[(place < counts[classes] - 1)[order]]]
