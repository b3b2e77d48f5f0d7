"""WebDataset tar shards, read by random access so that they shuffle and resume exactly as folders do."""

import glob
import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from zoo.data.dataset import Source
from zoo.data.decode import is_image_name
from zoo.data.listing import walk
from zoo.data.split_names import parse
from zoo.data.stores import Names, ShardStore, canonical, no_images
from zoo.data.tar_index import index_shard
from zoo.errors import InputError
from zoo.util.checks import MAX_CLASSES, some

MAX_SHARDS = 100_000


def is_shard_name(name: str) -> bool:
    return name.lower().endswith((".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"))


def find_shards(root: str) -> list[str]:
    """The tar shards in a folder, or none if it holds images: an archive often lies beside what came out of it."""
    shards = []
    for name in walk(root):
        if is_image_name(name) and "/" in name:
            return []
        if is_shard_name(name):
            shards.append(os.path.join(root, name))
    return shards


def expand(pattern: str) -> list[str]:
    """The files of a pattern with wildcards, `{000..127}` ranges or `{train,val}` lists."""
    patterns = list(islice(_braces(pattern), MAX_SHARDS + 1))
    if len(patterns) > MAX_SHARDS:
        raise InputError(f"{pattern} names more than the limit of {MAX_SHARDS:,} shards. Use fewer, larger ones.")
    paths = []
    for one in patterns:
        found = [one] if os.path.isfile(one) else list(filter(is_shard_name, filter(os.path.isfile, glob.glob(one))))
        if not found:
            raise InputError(f"no tar shard matches {one}. Check the pattern given as --data.")
        paths += found
    return paths


def _braces(pattern: str) -> Iterator[str]:
    match = re.search(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}", pattern)
    if not match:
        yield pattern
        return
    first, last, listed = match.groups()
    if listed:
        options = iter(listed.split(","))
    else:
        low, high = sorted((int(first), int(last)))
        width = len(first) if first.startswith("0") else 0
        options = (str(number).zfill(width) for number in range(low, high + 1))
    for option in options:
        yield from _braces(pattern[: match.start()] + option + pattern[match.end() :])


def read_shards(paths: list[str], skip_corrupt: bool, needs_train: bool = True) -> Source:
    paths = sorted({os.path.abspath(path) for path in paths}, key=canonical)
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    groups: dict[str, list[str]] = {}
    for path in paths:
        if not is_shard_name(path):
            raise InputError(f"{path} is not a tar shard. For an image folder, unpack any archive and give the folder.")
        words = re.findall("[a-z]+", os.path.relpath(path, root).lower())
        splits = list(filter(None, (parse(word).split for word in words)))
        groups.setdefault(splits[-1] if splits else "train", []).append(path)
    if needs_train and "train" not in groups:
        raise InputError(f"the shards in {root} are all named as {' or '.join(groups)}. Give the training shards too.")
    notes: list[str] = []
    indexed = {}
    for split, shards in groups.items():
        optional = split == "test" and len(groups) > 1
        store, labels = _index(shards, skip_corrupt, notes, may_lack_labels=optional)
        if optional and not any(labels):
            notes.append("Left out the test shards: they have no labelled images to score.")
        elif not labels:
            raise InputError(f"{some(shards, 2)}: no labelled images found. A sample is KEY.jpg with KEY.cls.")
        else:
            indexed[split] = store, labels
    naming = [indexed["train"]] if needs_train else indexed.values()
    classes, numbers = _classes(list(dict.fromkeys(label for _, labels in naming for label in labels if label)))
    stores = {}
    for split, (store, labels) in indexed.items():
        if unknown := [label for label in labels if label not in numbers]:
            where = store.path(int(np.argmax(store.labels == labels.index(unknown[0]))))
            raise InputError(
                f"the {split} shards have classes that the training shards lack: {some(map(repr, unknown))}, first at "
                f"{where}. Remove or relabel these samples, or add training images for them."
            )
        stores[split] = replace(store, labels=np.array([numbers[label] for label in labels])[store.labels])
    name = canonical(os.path.basename(root))
    train = stores.get("train") or no_images()
    return Source(name, classes, train, stores.get("val"), stores.get("test"), notes=tuple(notes))


def _index(
    shards: list[str], skip_corrupt: bool, notes: list[str], may_lack_labels: bool
) -> tuple[ShardStore, list[str]]:
    """A store whose labels are places in the list beside it. The empty string there stands for no label."""
    names, offsets, sizes, labels, ends = Names(), array("q"), array("q"), array("q"), array("q")
    seen: dict[str, int] = {}
    for shard in shards:
        entries, intact = index_shard(shard)
        if not intact and not skip_corrupt:
            advice = "Copy it again, or pass --skip-corrupt to use what can be read."
            raise InputError(f"{shard} is cut short or is no tar file: {len(entries):,} images were found. {advice}")
        if not intact:
            notes.append(f"{shard} is damaged: using its first {len(entries):,} images.")
        unlabelled = 0
        for entry in entries:
            label = _normal(entry.label)
            if not label and not may_lack_labels:
                if not skip_corrupt:
                    raise InputError(
                        f"{shard}:{entry.name} has no label. Add KEY.cls, or KEY.json with a 'label', or pass "
                        "--skip-corrupt to leave such images out. An archive of class folders must be unpacked."
                    )
                unlabelled += 1
                continue
            names.append(entry.name)
            offsets.append(entry.offset)
            sizes.append(entry.size)
            labels.append(seen.setdefault(label, len(seen)))
        if unlabelled:
            notes.append(f"Left out {unlabelled:,} image(s) with no label in {shard}.")
        ends.append(len(names))
    return ShardStore(tuple(shards), np.array(ends), names, *map(np.array, (offsets, sizes, labels))), list(seen)


def _normal(label: str | None) -> str:
    if label is None or label == "-1":  # the usual mark of an unlabelled test image
        return ""
    return str(int(label)) if _is_number(label) else canonical(label.encode(errors="backslashreplace").decode())


def _is_number(label: str) -> bool:
    return re.fullmatch("[0-9]{1,18}", label) is not None


def _classes(labels: list[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Numbers stay as they are, gaps included, so that they still fit pretrained weights. Names are sorted."""
    if not all(map(_is_number, labels)) or len(labels) == 1:
        names = tuple(sorted(labels))
        return names, {name: number for number, name in enumerate(names)}
    largest = max(map(int, labels))
    if largest >= MAX_CLASSES:
        raise InputError(f"the label {largest} is past the limit of {MAX_CLASSES:,} classes. Number them from 0.")
    return tuple(map(str, range(largest + 1))), {label: int(label) for label in labels}
