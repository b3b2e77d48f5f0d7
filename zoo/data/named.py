"""Data sets that are known by name."""

from importlib import resources

import numpy as np

from zoo.data.dataset import Source
from zoo.data.stores import MemoryStore

NAMES = ("cifar10", "cifar100", "svhn", "mnist", "fashion-mnist")


def read_sample() -> Source:
    path = resources.files("zoo.data.sample") / "fashion-mnist.npz"
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        train, test = (
            MemoryStore(arrays[f"{split}_images"][..., None], arrays[f"{split}_labels"].astype(np.int64))
            for split in ("train", "test")
        )
        classes = tuple(arrays["classes"].tolist())
    note = (
        f"Using a built-in sample of Fashion-MNIST ({len(train.labels):,} training and {len(test.labels):,} test "
        "images). Give other data with --data: an image folder, tar shards, or a name such as cifar10."
    )
    return Source("Fashion-MNIST sample", classes, train, test=test, notes=(note,), held_out=500)
