"""From what the user gave as `--data` to a `Data`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from zoo.data import probing
from zoo.data.arrays import read_arrays
from zoo.data.augment import Framing
from zoo.data.dataset import Data, Source
from zoo.data.decode import is_image_name
from zoo.data.division import Division, Past, divide
from zoo.data.folder import read_folder, read_plain_folder
from zoo.data.identity import identify
from zoo.data.labels_file import read_labels
from zoo.data.listing import walk
from zoo.data.named import NAMES, read_named, read_sample
from zoo.data.shards import expand, find_shards, read_shards
from zoo.data.tables import SUFFIXES, WORKBOOKS
from zoo.errors import InputError
from zoo.util.checks import MAX_IMAGE_SIZE, check_int, some, suggest
from zoo.util.console import printable


def load_data(
    source: str | None = None,
    *,
    image_size: int | None = None,
    seed: int = 0,
    search: bool = False,
    skip_corrupt: bool = False,
    channels: int | None = None,
    past: Past | None = None,
) -> Data:
    """Opens the sample (the default), a torchvision data set (`NAME` or `NAME:FOLDER`), an image folder, a labels
    file, an .npz file or shards. No val or test image has the bytes of a training image, or of one in the `past`.

    The answer depends on the arguments and the data alone, not on where the data lies or how it is listed.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"images can be read with 1 channel (grey) or 3 (colour), not {channels}.")
    if image_size is not None:
        check_int("--image-size", image_size, 1, MAX_IMAGE_SIZE)
    past = past or Past()
    division = open_divided(source, seed, search, skip_corrupt, past)
    found, splits, roster = division.source, division.splits, division.roster
    usual_channels, usual_size, long = probing.shape_of(found.train, skip_corrupt)
    channels, image_size = channels or (len(roster.mean) if roster else usual_channels), image_size or usual_size
    if roster:
        pixel_range, mean, std = roster.pixel_range, roster.mean, roster.std
    else:
        pixel_range = probing.pixel_range_of(found.train, past)
        mean, std = probing.statistics(found.train, skip_corrupt, channels, image_size, pixel_range)
    crop_mode = roster.crop_mode if roster else "squash" if long and not past.resumed else "center"
    cropped = probing.crop_notice(found.train, Framing.of_training(image_size), crop_mode == "squash")
    notes = (*found.notes, *division.notes, cropped)
    identity = identify(found, division.drawn, channels, image_size)
    return Data(
        name=found.name,
        classes=found.classes,
        channels=channels,
        image_size=image_size,
        mean=mean,
        std=std,
        notice=printable(" ".join(filter(None, notes))) or None,
        identity=roster.identity if roster else identity,
        train=splits["train"],
        arch=splits.get("arch"),
        val=splits["val"],
        test=splits.get("test"),
        flip=found.flip,
        skip_corrupt=skip_corrupt,
        crop_mode=crop_mode,
        pixel_range=pixel_range,
        left_out=division.left_out,
        drawn=division.drawn,
        seen=past.seen,
        identity_now=identity,
    )


def open_divided(source: str | None, seed: int, search: bool, skip_corrupt: bool, past: Past) -> Division:
    """The data in its splits, with no image decoded."""
    name = "sample" if source is None else os.fspath(source)
    with _reading(source):
        try:
            found = _read(name, skip_corrupt)
            if len(found.classes) < 2:
                raise InputError(f"{source} has only one class, {found.classes[0]!r}. A classifier needs two or more.")
            division = divide(found, seed, search, past)
        except InputError:
            if plain := _as_the_run_read_it(name, seed, search, skip_corrupt, past):
                return plain
            raise
        return division if division.roster else _as_the_run_read_it(name, seed, search, skip_corrupt, past) or division


def _as_the_run_read_it(source: str, seed: int, search: bool, skip_corrupt: bool, past: Past) -> Division | None:
    """A run that took each folder for a class, or a table alone, goes on so, whatever now lies beside them."""
    if past.roster and os.path.exists(path := os.path.expanduser(source)):
        with suppress(InputError):
            found = read_plain_folder(path) if os.path.isdir(path) else read_labels(path, skip_corrupt, alone=True)
            return divide(found, seed, search, past) if past.roster.restore(found, []) else None
    return None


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
        if shards := find_shards(path):
            return read_shards(shards, skip_corrupt, needs_train)
        if any(map(is_image_name, walk(path))) or not (found := [n for n in walk(path) if n.lower().endswith(".npz")]):
            return read_folder(path, skip_corrupt, needs_train)
        if len(found) > 1:
            raise InputError(f"{path} holds several data sets: {some(found)}. Give one of them as --data.")
        path = os.path.join(path, found[0])
    if os.path.isfile(path) and path.lower().endswith(".npz"):
        return read_arrays(path, needs_train)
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
