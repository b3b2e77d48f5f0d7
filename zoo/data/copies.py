"""Finds images with the same bytes: across the splits, and among those that a model's weights have seen."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import numpy as np

from zoo.data.dataset import HELD_OUT, NEW, TRAINED, Split
from zoo.data.stores import MemoryStore, Store

# An image that a run used: it was `trained` on, or else held out for validation.
SEEN = np.dtype([("size", "<i8"), ("digest", "<u8"), ("trained", "?")])
_GLANCE = 4096  # Bytes from the middle of a file. Uncompressed images all have one size, but mostly differ there.
_READERS, _CHUNK = 8, 512  # On a network disk, opening a file is mostly waiting.
_KNOWN: WeakKeyDictionary[Store, np.ndarray] = WeakKeyDictionary()  # Digests: of each whole image, and at a glance.


def _content(store: Store, index: int, glance: bool) -> bytes:
    if isinstance(store, MemoryStore):
        return store.pixels[index].tobytes()
    try:
        with store.open(index) as file:
            if not glance:
                return file.read()
            file.seek((int(store.sizes[index]) - _GLANCE) // 2)
            return file.read(_GLANCE)
    except (OSError, ValueError):
        return b""


def _digests(store: Store, indices: np.ndarray, glance: bool = False) -> np.ndarray:
    """0 for an image that cannot be read, which is nothing's copy. No image is hashed twice in the same way."""
    known = _KNOWN.setdefault(store, np.zeros((2, len(store.labels)), np.uint64))
    ways = ((store.sizes[indices] > _GLANCE) & (glance and not isinstance(store, MemoryStore))).astype(int)
    lacking = np.flatnonzero(known[ways, indices] == 0)

    def fill(start: int) -> None:
        chunk = lacking[start : start + _CHUNK]
        for way, index in zip(ways[chunk].tolist(), indices[chunk].tolist(), strict=True):
            if content := _content(store, index, bool(way)):
                known[way, index] = int.from_bytes(hashlib.sha256(content).digest()[:8], "little")

    with ThreadPoolExecutor(1 if isinstance(store, MemoryStore) else _READERS) as pool:
        list(pool.map(fill, range(0, len(lacking), _CHUNK)))
    return known[ways, indices]


def twins(first: Sequence[Split], second: Sequence[Split]) -> list[np.ndarray]:
    """A mask for each split of `first`, then of `second`: which images have their bytes on the other side too.

    Only files of equal size are opened, and only those that agree at a glance are read whole.
    """
    splits, sides = [*first, *second], [1] * len(first) + [0] * len(second)
    masks = [np.ones(len(split), bool) for split in splits]
    stages: list[Callable[[Store, np.ndarray], np.ndarray]] = [
        lambda store, indices: store.sizes[indices].astype(np.uint64),
        functools.partial(_digests, glance=True),
        _digests,
    ]
    for stage in stages:
        keys = [stage(split.store, split.indices[mask]) for split, mask in zip(splits, masks, strict=True)]
        both = [np.concatenate([np.zeros(0, np.uint64), *part]) for part in (keys[: len(first)], keys[len(first) :])]
        for mask, own, other in zip(masks, keys, sides, strict=True):
            mask[mask.copy()] = np.isin(own, both[other]) & (own != 0)
    return masks


def describe(trained: Iterable[Split], held_out: Iterable[Split]) -> np.ndarray:
    """A `SEEN` row for each image. This reads them all."""
    parts = [np.zeros(0, SEEN)]
    for split, flag in [*((each, True) for each in trained), *((each, False) for each in held_out)]:
        parts.append(rows := np.empty(len(split), SEEN))
        rows["size"], rows["trained"] = split.store.sizes[split.indices], flag
        rows["digest"] = _digests(split.store, split.indices)
    return np.concatenate(parts)


def familiarity(split: Split, seen: np.ndarray | None) -> np.ndarray:
    """`TRAINED`, `HELD_OUT` or `NEW` for each image."""
    found = np.full(len(split), NEW)
    if seen is not None:
        places = np.flatnonzero(np.isin(split.store.sizes[split.indices], seen["size"]))
        digests, seen = _digests(split.store, split.indices[places]), seen[seen["digest"] != 0]
        once = np.unique(digests, return_index=True)[1]
        found[places[once][np.isin(digests[once], seen["digest"])]] = HELD_OUT
        found[places[np.isin(digests, seen["digest"][seen["trained"]])]] = TRAINED
    return found
