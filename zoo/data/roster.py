"""The images that a run began with and the split of each, so that the run keeps its splits whenever it is opened.

A seed alone would not do: it draws by position, and with one file fewer it holds out images that were trained on.
"""

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zoo.data.dataset import SPLITS, Data, Source, Split
from zoo.data.depth import PixelRange
from zoo.data.identity import content_digest
from zoo.data.stores import MemoryStore, ShardStore, Store, canonical
from zoo.errors import InputError

# `split` is a place in SPLITS, or -1 for an image that is not used.
ROW = np.dtype([("key", "<u8"), ("size", "<i8"), ("label", "<i4"), ("split", "i1")])
# With more changes than both of these, it is other data.
MAX_CHANGES, MAX_CHANGED_SHARE = 20, 0.1


def _rows(store: Store) -> np.ndarray:
    """A key is a hash of the image's label and name, with no folder that a move would change."""
    rows = np.zeros(len(store.labels), ROW)
    rows["size"], rows["label"], rows["split"] = store.sizes, store.labels, -1
    if not isinstance(store, MemoryStore):
        keys = bytearray()
        for index, label in enumerate(store.labels.tolist()):
            shard = os.path.basename(store.shard(index)) if isinstance(store, ShardStore) else ""
            keys += hashlib.blake2b(canonical(f"{label}/{shard}/{store.names[index]}").encode(), digest_size=8).digest()
        rows["key"] = np.frombuffer(keys, "<u8")
    return rows


def _places(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Where each earlier key now is, or -1. A key that stands several times is paired in its order."""
    old, new = np.argsort(before, kind="stable"), np.argsort(now, kind="stable")
    repeat = np.arange(len(old)) - np.searchsorted(before[old], before[old])
    at = np.searchsorted(now[new], before[old]) + repeat
    found = at < np.searchsorted(now[new], before[old], side="right")
    places = np.full(len(old), -1)
    places[old[found]] = new[at[found]]
    return places


def _stores(source: Source) -> dict[str, Store]:
    return {name: store for name in ("train", "val", "test") if (store := getattr(source, name)) is not None}


@dataclass(frozen=True)
class Roster:
    """A `ROW` for each image of the data's own splits, and what the run made of them.

    `unreadable` is an image that the run could not read. Until there is one, changed data is refused.
    """

    rows: dict[str, np.ndarray]
    identity: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixel_range: PixelRange | None = None
    crop_mode: str = "center"
    unreadable: str | None = None

    @classmethod
    def of(cls, data: Data) -> "Roster":
        rows: dict[str, np.ndarray] = {}
        for name, split in data.drawn.items():
            home = "train" if split.store is data.train.store else name
            if home not in rows:
                rows[home] = _rows(split.store)
            rows[home]["split"][split.indices] = SPLITS.index(name)
        return cls(rows, data.identity, data.mean, data.std, data.pixel_range, data.crop_mode)

    def _find(self, source: Source, notes: list[str]) -> dict[str, np.ndarray] | None:
        """Where each image now is, or -1. None if too much has changed."""
        stores = _stores(source)
        same_counts = all(len(stores[name].labels) == len(rows) for name, rows in self.rows.items())
        if same_counts and content_digest(source) == self.identity["content_digest"]:
            return {name: np.arange(len(rows)) for name, rows in self.rows.items()}
        if not self.unreadable or isinstance(source.train, MemoryStore):
            return None
        places, removed, replaced, added = {}, 0, 0, 0
        for name, before in self.rows.items():
            now = _rows(stores[name])
            places[name] = _places(before["key"], now["key"])
            kept = places[name] >= 0
            removed, added = removed + int(np.sum(~kept)), added + len(now) - int(np.sum(kept))
            replaced += np.sum(before["size"][kept] != now["size"][places[name][kept]])
        if max(removed, added) + replaced > max(MAX_CHANGES, MAX_CHANGED_SHARE * sum(map(len, self.rows.values()))):
            return None
        counts = {"replaced": replaced, "removed": removed, "new and left out": added}
        if changes := ", ".join(f"{count:,} {what}" for what, count in counts.items() if count):
            notes.append(f"Images changed since the run began: {changes}. The others keep their splits.")
        return places

    def recognise(self, source: Source) -> dict[str, list[Split]]:
        """The images of each of the run's splits that the source still has, however much else has changed."""
        numbers = {name: number for number, name in enumerate(self.identity["classes"])}
        as_then, found = np.array([numbers.get(name, -1) for name in source.classes]), defaultdict(list)
        for home, store in _stores(source).items():
            if (before := self.rows.get(home)) is not None and not isinstance(store, MemoryStore):
                places = _places(before["key"], _rows(replace(store, labels=as_then[store.labels]))["key"])
                for code, name in enumerate(SPLITS):
                    if len(indices := places[(places >= 0) & (before["split"] == code)]):
                        found[name].append(Split(name, store, indices))
        return found

    def restore(self, source: Source, notes: list[str]) -> tuple[Source, dict[str, Split]] | None:
        """The part of the source that the run used, and the run's splits of it. None if it is other data."""
        classes = tuple(self.identity["classes"])
        unused: dict[str, Any] = dict.fromkeys(_stores(source).keys() - self.rows.keys())
        # Release 0.1.0 took the label 3.0 for 3.
        spelt = ([name.removesuffix(".0") for name in names] for names in (classes, source.classes))
        if next(spelt) != next(spelt) or not self.rows.keys() <= _stores(source).keys():
            return None
        source = replace(source, classes=classes, **unused)
        if (places := self._find(source, notes)) is None:
            return None
        splits = {}
        for (home, rows), (code, name) in ((item, each) for item in self.rows.items() for each in enumerate(SPLITS)):
            if not len(indices := places[home][rows["split"] == code]):
                continue
            if not len(left := indices[indices >= 0]):
                raise InputError(f"all of the run's {name} images are gone. Restore one, or start a new run.")
            if name in ("train", "arch"):  # Others stand in for those gone, so that the run keeps its steps.
                indices[indices < 0] = np.resize(left, len(indices) - len(left))
            splits[name] = Split(name, _stores(source)[home], indices[indices >= 0])
        return source, splits
