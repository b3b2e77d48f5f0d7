"""A data set as a reader finds it (`Source`) and as the trainer sees it (`Data`)."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.data.framing import Framing
from zoo.data.stores import Store
from zoo.errors import InputError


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
