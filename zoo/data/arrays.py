"""Images and labels as NumPy arrays in one .npz file, as MedMNIST and Keras ship them. No pickle is ever opened."""

import os
import re
import zipfile

import numpy as np

from zoo.data.dataset import Source
from zoo.data.parts import in_order
from zoo.data.split_names import parse
from zoo.data.stores import MemoryStore, canonical, no_images
from zoo.data.tables import label_text
from zoo.errors import InputError, naming
from zoo.util.checks import one_line, some

MAX_BYTES = 32 << 30
_ROLES = {"images": "x|images?|imgs?|data", "labels": "y|labels?|targets?"}


def _arrays(path: str) -> dict[tuple[str, str], np.ndarray]:
    """By split and role."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"its arrays take more than the limit of {MAX_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as file:
            keys: dict[tuple[str, str], str] = {}
            for key, (role, pattern) in ((key, role) for key in file.files for role in _ROLES.items()):
                words = [word for word in re.split(r"[\W_]+", key.lower()) if not parse(word).split]
                place = parse(key).split or "train", role
                if re.fullmatch(pattern, "".join(words)) and keys.setdefault(place, key) != key:
                    raise InputError(f"the {' '.join(place)} could be {keys[place]} or {key}. Keep one of them.")
            if not keys or any((split, role) not in keys for split, _ in keys for role in _ROLES):
                raise InputError(
                    f"it holds {some(file.files, 10)}. Name the arrays as in train_images and train_labels."
                )
            return {place: file[key] for place, key in keys.items()}
    except (InputError, OSError):
        raise
    except Exception as error:  # A damaged archive raises anything.
        if "pickle" in str(error):
            raise InputError("it holds pickled objects, which could run code. Save plain arrays instead.") from None
        raise InputError(f"it is damaged, or is no .npz file ({one_line(error)})") from None


def _pixels(images: np.ndarray) -> np.ndarray:
    """As NHWC."""
    given, images = images.shape, images[..., None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size or images.dtype.kind not in "buif":
        raise InputError(
            f"its images are {images.dtype} of shape {given}. They must be numbers, of shape (count, height, width), "
            "with or without 1 or 3 channels. Volumes are not read."
        )
    return np.ascontiguousarray(images * np.uint8(255) if images.dtype == bool else images)


def _labels(labels: np.ndarray, count: int) -> list[str]:
    if labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"there are {count:,} images, but their labels have the shape {labels.shape}")
    if labels.ndim == 2 and labels.shape[1] != 1:
        if not np.isin(labels, (0, 1)).all() or (labels.sum(1) != 1).any():
            raise InputError("an image has several labels or none, and a classifier takes one for each")
        labels = labels.argmax(1)
    if labels.dtype.kind in "bf":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise InputError("its labels must be whole numbers or text")
        labels = labels.astype(np.int64)
    values, places = np.unique(labels.ravel(), return_inverse=True)
    names = [label_text(os.fsdecode(value) if isinstance(value, bytes) else str(value)) for value in values.tolist()]
    return [names[place] for place in places.tolist()]


def read_arrays(path: str, needs_train: bool = True) -> Source:
    with naming(path):
        arrays = _arrays(path)
        pixels = {split: _pixels(array) for (split, role), array in arrays.items() if role == "images"}
        labels = {split: _labels(arrays[split, "labels"], len(pixels[split])) for split in pixels}
        if needs_train and "train" not in pixels:
            raise InputError("it has no train_images")
        classes = in_order(labels["train"] if needs_train else (name for each in labels.values() for name in each))
        if unknown := {name for each in labels.values() for name in each}.difference(classes):
            raise InputError(f"there are no training images of {some(map(repr, sorted(unknown)))}")
    numbers = {name: number for number, name in enumerate(classes)}
    stores = {
        split: MemoryStore(pixels[split], np.array([numbers[name] for name in labels[split]])) for split in pixels
    }
    name = canonical(os.path.basename(path))
    return Source(name, classes, stores.get("train") or no_images(), stores.get("val"), stores.get("test"))
