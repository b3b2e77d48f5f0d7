"""Any supervised task, on the user's own torch data sets or loaders."""

import random
import sys
from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from router.tensors import map_tensors
from zoo.data import Split, steps_per_epoch
from zoo.data.dataset import generator
from zoo.data.workers import prefetch
from zoo.errors import InputError
from zoo.runs.accuracy import Confusion
from zoo.settings import FIELDS, Settings, details
from zoo.tasks.base import Task
from zoo.tasks.samples import Samples, by_split, open_samples


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    skipped: tuple[str, ...] = ()

    def pin_memory(self) -> "Batch":
        return map_tensors(Tensor.pin_memory, self)


def _read(split: Split, indices: np.ndarray, seed: int) -> Batch:
    """The data set's own random transforms depend on `seed` alone, so that a resumed run sees the same batches."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    store: Any = split.store
    return Batch(*store.batch(indices.tolist()))


class _Training:
    """Makes this rank's share of any training step's batch. A split smaller than a batch is repeated."""

    def __init__(self, split: Split, batch_size: int, seed: int, rank: int, world_size: int) -> None:
        self._split, self._size, self._seed, self._rank = split, batch_size, seed, rank
        self._mine = np.array_split(np.arange(batch_size), world_size)[rank]
        self._epoch, self._order = -1, split.indices

    def __call__(self, step: int) -> Batch:
        epoch, number = divmod(step, steps_per_epoch(self._split, self._size))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, generator(self._seed, "order", epoch).permutation(self._split.indices)
        seed = int(generator(self._seed, "batch", step, self._rank).integers(2**32))
        return _read(self._split, self._order.take(number * self._size + self._mine, mode="wrap"), seed)


def _eval_batch(split: Split, mine: np.ndarray, size: int, first: int) -> Batch:
    return _read(split, mine[first : first + size], int(mine[first]))


class Datasets(Task):
    """Samples of `(inputs, target)`, which go to the model as the data set gives them."""

    data: Samples

    @staticmethod
    def takes(data: Any) -> bool:
        return isinstance(data, Samples) or by_split(data) is not None

    @staticmethod
    def defaults(source: Any) -> dict[str, Any]:
        train = (by_split(source) or {})["train"]
        own = {"batch_size": getattr(train, "batch_size", None), "workers": getattr(train, "num_workers", None)}
        return {name: value for name, value in own.items() if value is not None}

    @staticmethod
    def open(source: Any, settings: Settings, search: bool, image_size: int | None, past: Any) -> Samples:
        for name, field in FIELDS.items():
            for_images = name == "teacher" or (details(field)["group"] == "data" and name != "workers")
            if for_images and name in settings.given and getattr(settings, name):
                raise InputError(f"{name} is for images that the trainer reads itself, not for a torch data set")
        return open_samples(source, settings.seed, search)

    def check_unchanged(self, identity: dict[str, Any]) -> None:
        for key, now in self.data.identity.items():
            if identity.get(key) != now:
                raise InputError(f"cannot resume: the data has changed. Its {key} were {identity.get(key)}, not {now}.")

    def train_batches(
        self, split: Split, seed: int, start: int, plain: bool, **loading: Any
    ) -> Generator[Batch, None, None]:
        make = _Training(split, self.settings.batch_size, seed, loading["rank"], loading["world_size"])
        return prefetch(make, range(start, sys.maxsize), loading["workers"] or 0, loading["pin_memory"])

    def eval_batches(self, split: Split, batch_size: int, **loading: Any) -> Generator[Batch, None, None]:
        ranks = loading["world_size"]
        mine, size = np.array_split(split.indices, ranks)[loading["rank"]], -(-batch_size // ranks)
        starts, make = range(0, len(mine), size), partial(_eval_batch, split, mine, size)
        return prefetch(make, starts, min(loading["workers"] or 0, len(starts)), loading["pin_memory"])

    def tensors(self, batch: Batch, device: torch.device) -> tuple[Any, Any]:
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), (batch.inputs, batch.targets))

    def example(self) -> tuple[Any, Any]:
        train = self.data.train
        return self.tensors(_read(train, train.indices.take(range(2), mode="wrap"), 0), torch.device("cpu"))

    def model_options(self) -> dict[str, int]:
        images, labels = self.example()
        is_image = isinstance(images, Tensor) and images.ndim == 4 and images.shape[2] == images.shape[3]
        if not (is_image and isinstance(labels, Tensor) and labels.ndim == 1 and not labels.is_floating_point()):
            raise InputError("the zoo's spaces take square images, each with a class index: give a model of your own")
        alone = {"rank": 0, "world_size": 1, "workers": self.settings.workers, "pin_memory": False}
        splits = filter(None, (self.data.train, self.data.arch, self.data.val, self.data.test))
        last = max(int(batch.targets.max()) for split in splits for batch in self.eval_batches(split, 256, **alone))
        return {"num_classes": last + 1, "in_chans": images.shape[1], "image_size": images.shape[2]}

    def summary(self, confusion: Confusion) -> dict[str, Any]:
        return {"own_data": True}
