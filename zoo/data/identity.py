"""The facts by which a resumed run knows that its data has not changed."""

import hashlib
from typing import Any

import numpy as np

from zoo.data.dataset import SPLITS, Data, Source, Split
from zoo.data.stores import Store
from zoo.errors import InputError
from zoo.util.checks import some
from zoo.util.console import printable

VERSION = 1


def _stores(source: Source) -> list[Store]:
    return [store for store in (source.train, source.val, source.test) if store]


def content_digest(source: Source) -> str:
    """Of the images' relative names, sizes and labels."""
    content = hashlib.sha256()
    for store in _stores(source):
        for part in store.fingerprint():
            content.update(part)
        content.update(store.labels.astype("<i8").tobytes())
    return content.hexdigest()[:16]


def identify(source: Source, splits: dict[str, Split], channels: int, image_size: int) -> dict[str, Any]:
    """Holds no absolute path and no time, so a copy on another machine is the same data set."""
    division = hashlib.sha256()
    for name in sorted(splits):
        division.update(name.encode() + splits[name].indices.astype("<i8").tobytes())
    per_class = np.sum([np.bincount(store.labels, minlength=len(source.classes)) for store in _stores(source)], axis=0)
    return {
        "version": VERSION,
        "classes": list(source.classes),
        "images_per_class": per_class.tolist(),
        **{f"{name}_images": len(splits.get(name, ())) for name in SPLITS},
        "channels": channels,
        "image_size": image_size,
        "content_digest": content_digest(source),
        "split_digest": division.hexdigest()[:16],
    }


def check_unchanged(saved: dict[str, Any], data: Data) -> None:
    """Raises, naming the difference, unless `saved` is the identity of this data."""
    if saved != data.identity:
        advice = "Resume with the data and settings of that run, or start a new run in another --output folder."
        found = difference(saved, data.identity)
        raise InputError(printable(f"{data.name} is not the data that the run began with: {found}. {advice}"))


def difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Between two identities that are not equal, in words."""
    if old.get("version") != VERSION or old.keys() != new.keys():
        return f"the run describes its data in format {old.get('version')}, and this version reads format {VERSION}"
    if old["classes"] != new["classes"]:
        before, now = set(old["classes"]), set(new["classes"])
        changes = {"new": now - before, "missing": before - now}
        named = [f"{kind} classes {some(map(repr, sorted(names)))}" for kind, names in changes.items() if names]
        return "; ".join(named) or "the classes are in another order"
    counts = zip(new["classes"], old["images_per_class"], new["images_per_class"], strict=True)
    found = [f"class {name!r} had {was} images and has {has}" for name, was, has in counts if was != has]
    facts = ["channels", "image_size"] + ([] if found else [f"{name}_images" for name in SPLITS])
    found += [f"{key.replace('_', ' ')} was {old[key]} and is {new[key]}" for key in facts if old[key] != new[key]]
    if found:
        return some(found)
    if old["content_digest"] != new["content_digest"]:
        return "the counts are the same, but some images were renamed, replaced or relabelled"
    return "other images are held out, as with another --seed"
