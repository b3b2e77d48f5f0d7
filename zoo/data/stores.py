"""Labelled images with random access: in memory, in files, or inside tar shards.

Everything of which there is one per image is a flat array. A list of Python objects is several times larger,
and each forked worker would end up with a copy of its own, because reading an object writes its reference count.
"""

import io
import os
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

MAX_MEMBER_BYTES = 512 * 2**20


def canonical(name: str) -> str:
    """A name that is the same on every file system (macOS decomposes accents), and that JSON can hold."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


class Names:
    """A list of strings in one buffer."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._bounds = array("q", [0])

    def append(self, name: str) -> None:
        self._buffer += os.fsencode(name)
        self._bounds.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._buffer[self._bounds[index] : self._bounds[index + 1]]))

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))


@dataclass(frozen=True, eq=False)
class MemoryStore:
    pixels: np.ndarray  # NHWC
    labels: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.full(len(self.labels), self.pixels[:1].nbytes)

    def path(self, index: int) -> str:
        return f"image {index}"

    def fingerprint(self) -> Iterator[bytes]:
        for start in range(0, len(self.pixels), 1024):
            yield self.pixels[start : start + 1024].tobytes()


@dataclass(frozen=True, eq=False)
class FileStore:
    root: str
    names: Names  # relative to the root, with forward slashes
    sizes: np.ndarray
    labels: np.ndarray

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])

    def open(self, index: int) -> IO[bytes]:
        return open(self.path(index), "rb")

    def fingerprint(self) -> Iterator[bytes]:
        return _names_and_sizes(self.names, self.sizes)


@dataclass(frozen=True, eq=False)
class ShardStore:
    shards: tuple[str, ...]
    ends: np.ndarray  # for each shard, the number of images in it and in those before
    names: Names
    offsets: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray

    def shard(self, index: int) -> str:
        return self.shards[int(np.searchsorted(self.ends, index, side="right"))]

    def path(self, index: int) -> str:
        return f"{self.shard(index)}:{self.names[index]}"

    def open(self, index: int) -> IO[bytes]:
        if self.sizes[index] > MAX_MEMBER_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_MEMBER_BYTES // 2**20} MiB")
        # Opened for each read: a kept handle would share its position among forked workers.
        with open(self.shard(index), "rb") as file:
            file.seek(int(self.offsets[index]))
            return io.BytesIO(file.read(int(self.sizes[index])))

    def fingerprint(self) -> Iterator[bytes]:
        return _names_and_sizes(self.names, self.sizes)


def file_size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:  # a broken link: reading it reports it, or skips it, like any other corrupt file
        return 0


def no_images() -> FileStore:
    return FileStore("", Names(), np.zeros(0, np.int64), np.zeros(0, np.int64))


def _names_and_sizes(names: Names, sizes: np.ndarray) -> Iterator[bytes]:
    for name in names:
        yield canonical(name).encode() + b"\0"
    yield sizes.astype("<i8").tobytes()


Store = MemoryStore | FileStore | ShardStore
