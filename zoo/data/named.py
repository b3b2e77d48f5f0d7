"""Data sets that are known by name: the embedded sample, and torchvision's."""

import gzip
import math
import struct
import zlib
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.cache import locate
from zoo.data.dataset import Source
from zoo.data.stores import MemoryStore
from zoo.errors import InputError

NAMES = {name.replace("-", ""): name for name in ("cifar10", "cifar100", "svhn", "mnist", "fashion-mnist")}
MAX_IDX_BYTES = 2**30
_DIGITS = tuple("0123456789")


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


def read_named(name: str, folder: str | None) -> Source:
    from torchvision import datasets  # a second or so, which the sample need not pay

    if name == "svhn":
        return _read_svhn(datasets.SVHN, folder)
    if name.startswith("cifar"):
        return _read_cifar(name, datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100, folder)
    return _read_mnist(name, datasets.MNIST if name == "mnist" else datasets.FashionMNIST, folder)


def _read_cifar(name: str, dataset: Any, folder: str | None) -> Source:
    files = [file for file, _ in dataset.train_list + dataset.test_list] + [dataset.meta["filename"]]
    place = locate(
        name, folder, dataset.base_folder, files, lambda root: dataset(root, download=True), dataset.filename
    )
    # These files are pickles. torchvision compares each with its published checksum before it opens any.
    in_place = type(dataset.__name__, (dataset,), {"base_folder": ""})
    try:
        parts = [in_place(place, train=train) for train in (True, False)]
    except RuntimeError:
        raise _wrong_checksum(name, place) from None
    train, test = (MemoryStore(np.ascontiguousarray(part.data), np.array(part.targets, np.int64)) for part in parts)
    return Source(name, tuple(parts[0].classes), train, test=test)


def _read_svhn(dataset: Any, folder: str | None) -> Source:
    if find_spec("scipy") is None:
        raise InputError("SVHN comes as MATLAB files, which need SciPy. Install it with: pip install scipy")
    splits = ("train", "test")
    files = [dataset.split_list[split][1] for split in splits]
    place = locate("svhn", folder, "", files, lambda root: [dataset(root, split, download=True) for split in splits])
    try:
        parts = [dataset(place, split) for split in splits]
    except RuntimeError:
        raise _wrong_checksum("svhn", place) from None
    train, test = (MemoryStore(np.ascontiguousarray(part.data.transpose(0, 2, 3, 1)), part.labels) for part in parts)
    return Source("svhn", _DIGITS, train, test=test, flip=False)


def _wrong_checksum(name: str, place: Path) -> InputError:
    return InputError(
        f"the copy of {name} in {place} does not have the published checksums, so it was not opened. "
        "Delete it to download it again, or name another copy."
    )


def _read_mnist(name: str, dataset: Any, folder: str | None) -> Source:
    files = [file.removesuffix(".gz") for file, _ in dataset.resources]
    place = locate(name, folder, f"{dataset.__name__}/raw", files, lambda root: dataset(root, download=True))
    stores = []
    for prefix in ("train", "t10k"):
        images, labels = (
            _read_idx(place, f"{prefix}-images-idx3-ubyte"),
            _read_idx(place, f"{prefix}-labels-idx1-ubyte"),
        )
        if images.ndim != 3 or labels.shape != images.shape[:1] or labels.max() >= len(dataset.classes):
            raise InputError(f"the {prefix} images and labels in {place} are not those of {name}. Name another copy.")
        stores.append(MemoryStore(images[..., None], labels.astype(np.int64)))
    digits = name == "mnist"
    return Source(name, _DIGITS if digits else tuple(dataset.classes), stores[0], test=stores[1], flip=not digits)


def _read_idx(folder: Path, name: str) -> np.ndarray:
    """torchvision reads only unpacked files in its own layout, and Debian's are packed, in a read-only folder."""
    path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        with path.open("rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"  # by content, because browsers unpack a file and keep its name
            raw.seek(0)
            file = gzip.GzipFile(fileobj=raw) if packed else raw
            magic, dimensions = struct.unpack("3sB", file.read(4))
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            if magic != b"\0\0\x08" or not 0 < math.prod(shape) <= MAX_IDX_BYTES:
                raise ValueError
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile):
        raise InputError(
            f"{path} is damaged, or is not an IDX file of at most {MAX_IDX_BYTES // 2**30} GiB. "
            "Delete the copy to download it again, or name another."
        ) from None
