"""Which folders of a download are splits, which are classes, and which only wrap others."""

import os
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from zoo.data.decode import is_image_name
from zoo.data.listing import children, walk
from zoo.data.split_names import is_aside, is_masks, is_no_class, parse
from zoo.data.stores import canonical
from zoo.errors import InputError
from zoo.util.checks import some


class Place(NamedTuple):
    """Where a split's images lie. `classes` maps each class folder, relative to `root`, to the name of its class."""

    root: str
    classes: dict[str, str]


def image_folders(root: str) -> list[str]:
    above = (os.path.join(os.path.realpath(root), ""),)
    return [name for name in children(root)[0] if any(map(is_image_name, walk(root, f"{name}/", above)))]


def loose_images(root: str) -> int:
    return sum(map(is_image_name, children(root)[1]))


def unwrapped(root: str) -> str:
    """Unpacking an archive often leaves data/data/train. A lone split folder is no such wrapper."""
    while len(folders := image_folders(root)) == 1 and image_folders(inner := os.path.join(root, folders[0])):
        split, rest = parse(folders[0])
        if split and not rest and not {("train", ""), ("test", "")} <= set(map(parse, image_folders(inner))):
            break
        root = inner
    return root


def as_classes(root: str, without: Collection[str] = ()) -> Place:
    return Place(root, {name: canonical(name) for name in image_folders(root) if name not in without})


def _place(root: str, known: Collection[str] = ()) -> Place:
    """A split's folder. `known` has the training classes: a lone folder with such a name is that class."""
    while len(folders := image_folders(root)) == 1 and canonical(folders[0]) not in known:
        inner = os.path.join(root, folders[0])
        wraps = is_no_class(folders[0]) or folders[0] == os.path.basename(root)
        if not wraps and (len(image_folders(inner)) < 2 or loose_images(inner)):
            break
        root = inner
    return as_classes(root)


def _two_readings(root: str, first: str, second: str) -> InputError:
    return InputError(f"{root} can be read in two ways. Either {first}. Or {second}.")


def _as_they_stand(folders: Collection[str]) -> str:
    return f"the classes are {some(folders)}: then move these folders into a new one called train"


def _split_folders(root: str, folders: list[str]) -> dict[str, list[str]]:
    """Empty if the folders are classes. `bullet_train` beside `test_tube` is a class, and `train` beside `car`."""
    named = {name: parse(name) for name in folders if parse(name).split and not is_masks(parse(name).rest)}
    others = [name for name in folders if name not in named and not is_aside(name)]
    by_split: dict[str, list[str]] = defaultdict(list)
    for name, (split, _) in named.items():
        by_split[str(split)].append(name)
    paired = any(a.rest == b.rest and a.split != b.split for a in named.values() for b in named.values())
    holds = {name: set(_place(os.path.join(root, name)).classes) for name in named}
    bare = [name for name in named if not named[name].rest]
    if paired and (any(holds.values()) or len(others) < 2):
        return by_split
    if not others and (any(holds.values()) or (len(named) == 1 and bare)):
        return by_split
    if "train" not in by_split and bare == list(named) and all(holds[n] and holds[n] <= set(others) for n in named):
        return by_split  # The class folders beside these are the training images.
    doubtful = [name for name in bare if holds[name] or named[name].split != "train"]
    if len(others) < 2 and any(holds[name] and named[name].split == "train" for name in doubtful):
        return by_split
    if doubtful and others and "invalid" not in map(str.lower, others):
        splits = f"{some(doubtful)} is a split: then give it class folders, and move {some(others)} into train or away"
        raise _two_readings(root, _as_they_stand(folders), splits)
    return {}


def _one_for_each_split(root: str, by_split: dict[str, list[str]]) -> dict[str, tuple[str, Place]]:
    """Each split's folder, by name. Of `Test` with classes and `test-multiple` with none, that is the first."""
    found: dict[str, tuple[str, Place]] = {}
    for split in sorted(by_split, key=lambda split: split != "train"):
        known = found["train"][1].classes.values() if "train" in found else ()
        places = {name: _place(os.path.join(root, name), known) for name in by_split[split]}
        if len(labelled := [name for name, place in places.items() if place.classes]) > 1:
            raise InputError(f"{root} has more than one folder for a split: {some(labelled)}. Keep one of them.")
        name = (labelled or by_split[split])[0]
        found[split] = name, places[name]
    return found


def _without_splits(root: str, folders: list[str], notes: list[str]) -> dict[str, Place]:
    """Class folders, unless what they hold says that they are something else."""
    inner = {name: image_folders(unwrapped(os.path.join(root, name))) for name in folders}
    inner = {name: found for name, found in inner.items() if len(found) > 1 and not loose_images(f"{root}/{name}")}
    if again := [name for name in inner if set(inner[name]) <= set(folders) - set(inner)]:
        notes.append(f"Left out {some(again)} in {root}: it holds the other class folders again.")
    if len(inner) == len(folders) > 1:
        places: dict[str, Place] = defaultdict(lambda: Place(root, {}))
        parts = [(name, part, parse(part)) for name in folders for part in image_folders(os.path.join(root, name))]
        if all(named.split and not named.rest for _, _, named in parts):  # cat/train, cat/test, dog/train, ...
            for name, part, named in parts:
                places[str(named.split)].classes[f"{name}/{part}"] = canonical(name)
            return dict(places)
        shared = sorted(set.intersection(*map(set, inner.values())))
        if len(shared) > 1 and 2 * len(shared) >= min(map(len, inner.values())):
            each = f"each is a data set of its own, with {some(shared)}: then give one of them as --data"
            raise _two_readings(root, _as_they_stand(folders), each)
    return {"train": as_classes(root, again)}


def find_places(root: str, notes: list[str]) -> dict[str, Place]:
    """Each split's place in a folder that is `unwrapped`. A place may have no class folders."""
    folders = image_folders(root)
    if not (by_split := _split_folders(root, folders)):
        return _without_splits(root, folders, notes)
    if "test" not in by_split:
        spelt = [name for name in folders if name.lower() in ("eval", "evaluation")]
        by_split = by_split | ({"test": spelt} if spelt else {})
    found = _one_for_each_split(root, by_split)
    places, used = {split: place for split, (_, place) in found.items()}, [name for name, _ in found.values()]
    unused = [name for name in folders if name not in used]
    if "train" not in places and not all(map(is_aside, unused)):
        return places | {"train": as_classes(root, used)}
    if unused:
        notes.append(f"Left out {some(unused)} in {root}: not train, val or test.")
    return places


def refuse_masks(place: Place) -> None:
    """A segmentation data set would otherwise train a classifier to tell its images from its masks."""
    masks = [name for name in place.classes if is_masks(name)]
    images = [name for name in place.classes if name.lower() in ("images", "image", "imgs", "img", "jpegimages")]
    if masks and images and len(masks) + len(images) == len(place.classes):
        classes = f"the classes are {some(place.classes)}: then rename {images[0]}"
        parts = f"{some(masks)} only describes {images[0]}: then list each image and its class in a CSV file"
        raise _two_readings(place.root, classes, parts)
