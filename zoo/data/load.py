"""From what the user gave as `--data` to a `Data`."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from zoo.data.augment import Framing, centre_crop
from zoo.data.dataset import Data, Source, generator, make_splits
from zoo.data.decode import CorruptImage, read_header, read_image
from zoo.data.folder import find_shards, read_folder
from zoo.data.identity import identify
from zoo.data.labels_file import SUFFIXES, WORKBOOKS, read_labels
from zoo.data.named import NAMES, read_named, read_sample
from zoo.data.shards import expand, read_shards
from zoo.data.stores import MemoryStore, Store
from zoo.errors import InputError
from zoo.util.checks import MAX_IMAGE_SIZE, check_int, suggest
from zoo.util.console import printable

T = TypeVar("T")
LARGE = 224
PROBED_FILES = 256
_NOTICED = 0.1  # The share of the images that must lose most of their area before that is said.


def load_data(
    source: str | None = None,
    *,
    image_size: int | None = None,
    seed: int = 0,
    search: bool = False,
    skip_corrupt: bool = False,
    channels: int | None = None,
) -> Data:
    """Opens the sample (the default), a torchvision data set (`NAME` or `NAME:FOLDER`), an image folder, a labels
    file or shards.

    The answer depends on the arguments and the data alone, not on where the data lies or how it is listed.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"images can be read with 1 channel (grey) or 3 (colour), not {channels}.")
    if image_size is not None:
        check_int("--image-size", image_size, 1, MAX_IMAGE_SIZE)
    with _reading(source):
        found = _read("sample" if source is None else os.fspath(source), skip_corrupt)
        if len(found.classes) < 2:
            raise InputError(f"{source} has only one class, {found.classes[0]!r}. A classifier needs two or more.")
        splits = make_splits(found, seed, search)
    widths, heights, depths = zip(*_probe(found.train, skip_corrupt, read_header), strict=True)
    sides = list(map(min, widths, heights))
    channels = channels or max(depths)
    image_size = image_size or min(LARGE, sorted(sides)[len(sides) // 2])
    mean, std = _statistics(found.train, skip_corrupt, channels, min(image_size, LARGE))
    notes = (*found.notes, crop_notice(found.train, Framing.of_training(image_size)))
    return Data(
        name=found.name,
        classes=found.classes,
        channels=channels,
        image_size=image_size,
        mean=mean,
        std=std,
        notice=printable(" ".join(filter(None, notes))) or None,
        identity=identify(found, splits, channels, image_size),
        train=splits["train"],
        arch=splits.get("arch"),
        val=splits["val"],
        test=splits.get("test"),
        flip=found.flip,
        skip_corrupt=skip_corrupt,
    )


def open_source(source: str, skip_corrupt: bool = False) -> Source:
    """The data as it lies, to be scored: nothing is held out, and it may have one class or no training images."""
    with _reading(source):
        return _read(source, skip_corrupt, needs_train=False)


@contextmanager
def _reading(source: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"cannot read {error.filename or source}: {error.strerror or error}"
        raise InputError(printable(f"{reason}. Check the path and its permissions.")) from None
    except InputError as error:
        raise InputError(printable(str(error))) from None


def _named(source: str) -> tuple[str | None, str]:
    name, _, folder = source.partition(":")
    return NAMES.get(re.sub("[-_ ]", "", name.lower())), folder


def from_anywhere(source: str) -> str:
    """The same data, spelt so that it opens from any working folder."""
    known, folder = _named(source)
    if source == "sample" or (known and not folder):
        return source
    return f"{known}:" * bool(known) + os.path.abspath(os.path.expanduser(folder if known else source))


def _read(source: str, skip_corrupt: bool, needs_train: bool = True) -> Source:
    if source == "sample":
        return read_sample()
    known, folder = _named(source)
    if known:
        return read_named(known, folder or None)
    if re.match(r"\w+://|pipe:", source):
        raise InputError(f"--data {source} is not a local path. Copy or mount the data, and give its folder.")
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        shards = find_shards(path)
        return read_shards(shards, skip_corrupt, needs_train) if shards else read_folder(path, needs_train)
    if os.path.isfile(path) and path.lower().endswith(SUFFIXES + WORKBOOKS):
        return read_labels(path, skip_corrupt, needs_train)
    if os.path.isfile(path):
        return read_shards([path], skip_corrupt, needs_train)
    if re.search(r"[*?\[{]", path):
        return read_shards(expand(path), skip_corrupt, needs_train)
    names = ["sample", *NAMES.values()]
    hint = (
        suggest(source.partition(":")[0], names) or f". Give an image folder, a CSV file, shards or {', '.join(names)}."
    )
    raise InputError(f"--data {source!r} is neither a path that exists nor a known data set{hint}")


def _probed(store: Store) -> list[int]:
    """A few images. They are the same ones for every seed, so that runs on one data set agree on its facts."""
    count = len(store.labels)
    wanted = 2048 if isinstance(store, MemoryStore) else PROBED_FILES
    return np.sort(generator(0, "probe").choice(count, min(count, wanted), replace=False)).tolist()


def crop_notice(store: Store, framing: Framing | None) -> str | None:
    """Says so if the crop discards most of many images, as it does of panoramas, receipts and spectrograms."""
    if framing is None or isinstance(store, MemoryStore):  # Those are square.
        return None
    tried, cut = _probed(store), []
    for index in tried:
        with suppress(CorruptImage):  # It is reported when it is used.
            width, height, _ = read_header(store, index)
            if (kept := framing.kept(width, height)) < 0.5:
                cut.append((kept, index, f"{width}x{height}"))
    if not cut or len(cut) < _NOTICED * len(tried):
        return None
    kept, index, size = sorted(cut)[len(cut) // 2]
    shape = "square" if framing.height == framing.width else f"{framing.width}x{framing.height}"
    return (
        f"The {shape} crop discards most of {len(cut)} of the {len(tried)} image(s) looked at: it keeps {kept:.0%} of "
        f"{store.path(index)} ({size}). If their ends matter, pad or resize the images to that shape first."
    )


def _probe(store: Store, skip_corrupt: bool, read: Callable[[Store, int], T]) -> list[T]:
    results, errors = [], []
    for index in _probed(store):
        try:
            results.append(read(store, index))
        except CorruptImage as error:
            if not skip_corrupt:
                raise
            errors.append(f"{error.path}: {error.reason}")
    if not results:
        problem = f"none of the {len(errors)} training images tried can be read, too many for --skip-corrupt"
        raise InputError(printable(f"{problem}. The first is {errors[0]}. Check that the data is complete."))
    return results


def _statistics(store: Store, skip_corrupt: bool, channels: int, size: int) -> tuple[tuple[float, ...], ...]:
    def sums(store: Store, index: int) -> np.ndarray:
        pixels = np.asarray(centre_crop(read_image(store, index, channels, size), size), np.int64).reshape(-1, channels)
        return np.stack([pixels.sum(0), (pixels**2).sum(0)])  # integers, so no processor rounds them differently

    found = _probe(store, skip_corrupt, sums)
    mean, square = np.sum(found, axis=0) / (len(found) * size**2)
    std = np.sqrt(np.maximum(square - mean**2, 1))  # a constant channel must not divide by zero
    return tuple(tuple(round(value / 255, 4) for value in values.tolist()) for values in (mean, std))
