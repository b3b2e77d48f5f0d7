"""What a few of a data set's images say of all: their channels, size, range of values and statistics."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from zoo.data.augment import Framing, centre_crop
from zoo.data.copies import familiarity
from zoo.data.dataset import TRAINED, Split, generator
from zoo.data.decode import CorruptImage, read_deep, read_header, read_image
from zoo.data.depth import PixelRange, assumed_range, measure, suits
from zoo.data.division import Past
from zoo.data.stores import MemoryStore, Store
from zoo.errors import InputError
from zoo.util.console import printable

T = TypeVar("T")
LARGE = 224
PROBED_FILES = 256
_NOTICED = 0.1  # The share of the images that must lose most of their area before that is said.
_VALUES = 4096  # From each deep image.


def _probed(store: Store) -> list[int]:
    """A few images. They are the same ones for every seed, so that runs on one data set agree on its facts."""
    count = len(store.labels)
    wanted = 2048 if isinstance(store, MemoryStore) else PROBED_FILES
    return np.sort(generator(0, "probe").choice(count, min(count, wanted), replace=False)).tolist()


def crop_notice(store: Store, framing: Framing | None, stretched: bool = False) -> str | None:
    """Says so if the crop discards most of many images, as it does of panoramas, receipts and spectrograms."""
    if framing is None:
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
    advice = "If their ends matter, pad or resize the images to that shape first."
    return (
        f"The {shape} crop discards most of {len(cut)} of the {len(tried)} image(s) looked at: it keeps {kept:.0%} of "
        f"{store.path(index)} ({size}). {'So they are stretched to that shape instead.' if stretched else advice}"
    )


def _each(store: Store, skip_corrupt: bool, read: Callable[[Store, int], T]) -> list[T]:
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


def statistics(
    store: Store, skip_corrupt: bool, channels: int, size: int, pixel_range: PixelRange | None
) -> tuple[tuple[float, ...], ...]:
    """Each channel's mean and standard deviation, on a scale of 0 to 1."""
    size = min(size, LARGE)

    def sums(store: Store, index: int) -> np.ndarray:
        image = centre_crop(read_image(store, index, channels, size, pixel_range), size)
        pixels = np.asarray(image, np.int64).reshape(-1, channels)
        return np.stack([pixels.sum(0), (pixels**2).sum(0)])  # integers, so no processor rounds them differently

    found = _each(store, skip_corrupt, sums)
    mean, square = np.sum(found, axis=0) / (len(found) * size**2)
    std = np.sqrt(np.maximum(square - mean**2, 1))  # a constant channel must not divide by zero
    return tuple(tuple(round(value / 255, 4) for value in values.tolist()) for values in (mean, std))


def shape_of(store: Store, skip_corrupt: bool) -> tuple[int, int, bool]:
    """The channels, the median shorter side up to `LARGE`, and whether a square would cut most images in half."""
    widths, heights, depths = zip(*_each(store, skip_corrupt, read_header), strict=True)
    long = sum(max(sides) >= 2 * min(sides) for sides in zip(widths, heights, strict=True))
    sides = sorted(map(min, widths, heights))
    return max(depths), min(LARGE, sides[len(sides) // 2]), 2 * long > len(sides)


def _deep_samples(store: Store) -> dict[int, np.ndarray]:
    """Some values of some deep images. A rare class may be the hottest, so one image of each is among them."""
    samples, firsts = {}, np.unique(store.labels, return_index=True)[1][:PROBED_FILES].tolist()
    for index in dict.fromkeys(_probed(store) + firsts):
        with suppress(CorruptImage):  # It is reported when it is used.
            if (values := read_deep(store, index)) is not None:
                values = values.ravel()
                drawn = generator(0, "values").integers(len(values), size=_VALUES) if len(values) > _VALUES else ...
                samples[index] = np.append(values[drawn], np.array([np.fmin.reduce(values), np.fmax.reduce(values)]))
    return samples


def pixel_range_of(store: Store, past: Past) -> PixelRange | None:
    """One range for all deep images, from the training images. Trained weights keep theirs while it suits the data."""
    samples = {} if past.resumed else _deep_samples(store)
    if (measured := measure(list(samples.values()))) is None:
        return past.pixel_range
    own_data = (familiarity(Split("train", store, np.array(list(samples))), past.seen) == TRAINED).any()
    theirs = past.pixel_range or (assumed_range(np.concatenate(list(samples.values()))) if own_data else None)
    return theirs if theirs and suits(theirs, measured, 1 / 32 if own_data else 1 / 4) else measured


def depth_notice(store: Store, pixel_range: PixelRange | None) -> str | None:
    """Says so if deep images lie outside a trained model's range, or fill little of it."""
    samples = list(_deep_samples(store).values())
    if (measured := measure(samples)) is None:
        return None
    low, high = pixel_range or assumed_range(np.concatenate(samples))
    if suits((low, high), measured, 1 / 8):
        return None
    return (
        f"these images' values run from about {measured[0]:.6g} to {measured[1]:.6g}, but this model takes {low:.6g} "
        f"for black and {high:.6g} for white. Check that they are in the units of its training images."
    )
