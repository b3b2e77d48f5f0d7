"""The images that a run began with, so that each stays in its split when unreadable ones are replaced or removed.

Held-out images are drawn by position. With one file fewer the same seed draws others, most of them trained on.
"""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from zoo.data.dataset import Data, Source, Split, make_splits
from zoo.data.stores import FileStore, MemoryStore, ShardStore, canonical
from zoo.errors import InputError

ROW = np.dtype([("key", "<u8"), ("size", "<i8"), ("label", "<i4")])
# With more changes than both of these, it is other data.
MAX_CHANGES, MAX_CHANGED_SHARE = 20, 0.1


def _rows(store: FileStore | ShardStore) -> np.ndarray:
    """A key is a hash of the image's label and name, with no folder that a move would change."""
    keys = bytearray()
    for index, label in enumerate(store.labels.tolist()):
        shard = os.path.basename(store.shard(index)) if isinstance(store, ShardStore) else ""
        keys += hashlib.blake2b(canonical(f"{label}/{shard}/{store.names[index]}").encode(), digest_size=8).digest()
    rows = np.empty(len(store.labels), ROW)
    rows["key"], rows["size"], rows["label"] = np.frombuffer(keys, "<u8"), store.sizes, store.labels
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


def _source_of(data: Data) -> Source:
    own_val = None if data.val.store is data.train.store else data.val.store
    return Source(data.name, data.classes, data.train.store, own_val, data.test.store if data.test else None)


def _stores(source: Source) -> dict[str, Any]:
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
    unreadable: str | None = None

    @classmethod
    def of(cls, data: Data, earlier: "Roster | None" = None) -> "Roster | None":
        """`earlier` is the one that divided the data, if any did. Images in memory need none."""
        if earlier is not None:
            return cls(earlier.rows, data.identity, data.mean, data.std, earlier.unreadable)
        if isinstance(data.train.store, MemoryStore):
            return None
        rows = {name: _rows(store) for name, store in _stores(_source_of(data)).items()}
        return cls(rows, data.identity, data.mean, data.std)

    def matched(self, source: Source) -> Source:
        """The source with a `divide` that keeps the run's splits; or as it is, if it is other data."""
        stores = _stores(source)
        same_kind = stores.keys() == self.rows.keys() and not isinstance(source.train, MemoryStore)
        if not same_kind or list(source.classes) != self.identity["classes"]:
            return source
        places, removed, replaced, added = {}, 0, 0, 0
        for name, before in self.rows.items():
            now = _rows(stores[name])
            places[name] = _places(before["key"], now["key"])
            kept = places[name] >= 0
            removed, added = removed + int(np.sum(~kept)), added + len(now) - int(np.sum(kept))
            replaced += np.sum(before["size"][kept] != now["size"][places[name][kept]])
        limit = max(MAX_CHANGES, MAX_CHANGED_SHARE * sum(map(len, self.rows.values())))
        if max(removed, added) + replaced > limit:
            return source
        counts = {"replaced": replaced, "removed": removed, "new and left out": added}
        changes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        notes = [f"Images changed since the run began: {changes}. The others keep their splits."] * bool(changes)
        return replace(source, notes=tuple(notes), divide=partial(self._divide, source, places))

    def _divide(self, source: Source, places: dict[str, np.ndarray], seed: int, search: bool) -> dict[str, Split]:
        stores, splits = _stores(source), {}
        listed = {
            name: replace(stores[name], labels=rows["label"].astype(np.int64)) for name, rows in self.rows.items()
        }
        for name, split in make_splits(replace(source, **listed), seed, search).items():
            home = name if name in stores else "train"
            indices = places[home][split.indices]
            left = indices[indices >= 0]
            if not len(left):
                raise InputError(f"all of the run's {name} images are gone. Restore one, or start a new run.")
            if name in ("train", "arch"):  # Others stand in for those gone, so that the run keeps its steps.
                indices[indices < 0] = np.resize(left, len(indices) - len(left))
            splits[name] = Split(name, stores[home], indices[indices >= 0])
        return splits

    def divided(self, data: Data, seed: int) -> Data | None:
        """The data in the splits that this seed made of the roster's images. None if it is other data."""
        if (source := self.matched(_source_of(data))).divide is None:
            return None
        splits: dict[str, Any] = make_splits(source, seed, data.arch is not None)
        return replace(data, notice=" ".join(filter(None, [data.notice, *source.notes])) or None, **splits)

    def restored(self, data: Data, seed: int) -> Data | None:
        """As `divided`, for the run itself: with the identity and the statistics that it began with."""
        found, channels = self.divided(data, seed), len(self.mean)
        return found and replace(found, identity=self.identity, channels=channels, mean=self.mean, std=self.std)
