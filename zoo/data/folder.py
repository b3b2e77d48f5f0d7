"""Image folders: `train/CLASS/...` with optional `val` and `test` beside it, or just `CLASS/...`."""

import os
from array import array

import numpy as np

from zoo.data.dataset import Source
from zoo.data.decode import is_image_name
from zoo.data.identity import some
from zoo.data.labels_file import Row, read_annotations, store_of
from zoo.data.listing import SPLIT_NAMES, children, walk
from zoo.data.shards import is_shard_name
from zoo.data.stores import FileStore, Names, canonical, file_size, no_images
from zoo.errors import InputError, naming

_LAYOUT = "Put the images in a folder for each class, as in train/cat/1.jpg or cat/1.jpg."
_OR_LABELS = "Or list each file and its label in a CSV file, and give that as --data."
_ANNOTATIONS = "val_annotations.txt"  # Tiny-ImageNet's
_NO_CLASS = {"images", "image", "imgs", "img", "test", "test_images", "unknown", "unlabeled", "unlabelled"}


def find_shards(root: str) -> list[str]:
    """The tar shards in a folder, or none if it holds images: an archive often lies beside what came out of it."""
    shards = []
    for name in walk(root):
        if is_image_name(name) and "/" in name:
            return []
        if is_shard_name(name):
            shards.append(os.path.join(root, name))
    return shards


def read_folder(root: str, needs_train: bool = True) -> Source:
    root = os.path.abspath(root)
    name = canonical(os.path.basename(root))
    folders = _image_folders(root)
    # Unpacking an archive often leaves data/data/train.
    while len(folders) == 1 and folders[0].lower() not in SPLIT_NAMES and _image_folders(f"{root}/{folders[0]}"):
        root = os.path.join(root, folders[0])
        folders = _image_folders(root)
    places = _split_folders(root, folders)
    if needs_train and "train" not in places:
        named = some(map(os.path.basename, places.values()))
        raise InputError(f"{root} has {named}, but no train folder with images. {_LAYOUT}")
    notes = []
    if places.get("train") != root and (unused := [f for f in folders if os.path.join(root, f) not in places.values()]):
        notes.append(f"Left out {some(unused)} in {root}: not train, val or test.")
    rows = {split: _annotations(place, notes) for split, place in places.items()}
    labels = {
        split: {row.label for row in rows[split]} or set(map(canonical, _image_folders(place)))
        for split, place in places.items()
    }
    if "test" in places and len(places) > 1 and _is_unlabelled(labels["test"], labels.get("train", set())):
        notes.append(f"Left out {places.pop('test')}: its images have no class folders, so they cannot be scored.")
    classes = tuple(sorted({label for split in (["train"] if needs_train else places) for label in labels[split]}))
    stores = {}
    for split, place in places.items():
        if rows[split]:
            with naming(os.path.join(place, _ANNOTATIONS)):
                stores[split] = store_of(place, rows[split], classes)
            continue
        stores[split] = _read_split(place, classes)
        if loose := sum(map(is_image_name, children(place)[1])):
            notes.append(f"Left out {loose:,} image(s) in {place} that are in no class folder.")
    train = stores.get("train") or no_images()
    return Source(name, classes, train, stores.get("val"), stores.get("test"), notes=tuple(notes))


def _is_unlabelled(folders: set[str], known: set[str]) -> bool:
    """Whether a split's images lie loose, or in one folder whose name is no class, such as test/images."""
    return len(folders) < 2 and all(name.lower() in _NO_CLASS and name not in known for name in folders)


def _annotations(place: str, notes: list[str]) -> list[Row]:
    """The labels of a split that lists them. Once its images are sorted into class folders, those count."""
    listed = os.path.isfile(path := os.path.join(place, _ANNOTATIONS))
    return read_annotations(path, notes) if listed and _is_unlabelled(set(_image_folders(place)), set()) else []


def _image_folders(root: str) -> list[str]:
    above = (os.path.join(os.path.realpath(root), ""),)
    return [name for name in children(root)[0] if any(map(is_image_name, walk(root, f"{name}/", above)))]


def _split_folders(root: str, folders: list[str]) -> dict[str, str]:
    named = [name for name in folders if name.lower() in SPLIT_NAMES]
    splits = [SPLIT_NAMES[name.lower()] for name in named]
    places = {split: os.path.join(root, name) for split, name in zip(splits, named, strict=True)}
    # A "train" beside "car" and "ship" is a class, unless it holds class folders in place of images.
    holds_classes = "train" in places and not any(map(is_image_name, children(places["train"])[1]))
    if not named or not (holds_classes or len(named) == len(folders) or len(named) > 1):
        return {"train": root}
    if len(places) < len(named):
        same = [name for name, split in zip(named, splits, strict=True) if splits.count(split) > 1]
        raise InputError(f"{root} has more than one folder for a split: {some(same)}. Keep one of them.")
    return places


def _read_split(root: str, classes: tuple[str, ...]) -> FileStore:
    folders = _image_folders(root)
    if _is_unlabelled(set(folders), set(classes)):
        if not folders and not any(map(is_image_name, children(root)[1])):
            raise InputError(f"{root} has no images. {_LAYOUT}")
        raise InputError(f"{root} has images but no class folders. {_LAYOUT} {_OR_LABELS}")
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [repr(folder) for folder in folders if canonical(folder) not in numbers]:
        raise InputError(
            f"{root} has classes that the training images lack: {some(unknown)}. "
            "Rename or remove these folders, or add training images for them."
        )
    names, sizes, labels = Names(), array("q"), array("q")
    above = (os.path.join(os.path.realpath(root), ""),)
    for folder in folders:
        label = numbers[canonical(folder)]
        for name in filter(is_image_name, walk(root, f"{folder}/", above)):
            names.append(name)
            sizes.append(file_size(os.path.join(root, name)))
            labels.append(label)
    return FileStore(root, names, np.frombuffer(sizes, np.int64), np.frombuffer(labels, np.int64))
