"""Deep images, of 16 bits, 32 bits or floats: the one range of values that a data set maps to black and white."""

from collections.abc import Sequence

import numpy as np

PixelRange = tuple[float, float]
_USUAL_TOPS = (1, 255, 1023, 4095, 16383, 65535)
_TAIL = 0.1  # Percent of the pixels, at each end, that may be hot or dead.


def assumed_range(values: np.ndarray) -> PixelRange:
    """For a model that has no range of its own: all 16 bits, and for floats 0 to 1 or else 0 to 255."""
    if values.dtype.kind != "f":
        return 0, 65535
    return 0, 1 if np.nan_to_num(values).max() <= 1 else 255


def to_bytes(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Values beyond the range are clipped, and NaN is black. Bytes stay as they are."""
    if values.dtype == np.uint8:
        return values
    if pixel_range is None and values.dtype.kind != "f":
        return (values.astype(np.int64).clip(0, 65535) >> 8).astype(np.uint8)
    low, high = pixel_range or assumed_range(values)
    shares = (np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high) - low) / (high - low)
    return (255 * shares).round().astype(np.uint8)


def _without_marker(values: np.ndarray) -> np.ndarray:
    """Sorted values, less a lowest one that lies far from all others: -9999 and the like mean "no data"."""
    rest = values[values != values[0]]
    isolated = len(np.unique(rest)) > 16 and abs(rest[0] - values[0]) > 4 * abs(rest[-1] - rest[0])
    return rest if isolated else values


def measure(samples: Sequence[np.ndarray]) -> PixelRange | None:
    """The range of some images' values, without outliers. One that fills most of a usual range becomes that."""
    values = np.sort(np.concatenate([np.empty(0), *(sample.ravel() for sample in samples)]))
    if not len(values := values[np.abs(values) < 1e30]):
        return None
    values = _without_marker(_without_marker(values)[::-1])[::-1]
    low, high = np.percentile(values, (_TAIL, 100 - _TAIL))
    if reach := high - low:
        values = values[(values >= low - reach) & (values <= high + reach)]
    low, high = float(values[0]), float(values[-1])
    for top in _USUAL_TOPS:
        if low >= 0 and high <= top < 2 * (high - low):
            return 0.0, float(top)
    return low, high if high > low else low + max(1.0, abs(low))


def suits(pixel_range: PixelRange, measured: PixelRange, least: float) -> bool:
    """Whether the range clips little of what was measured, and that fills at least the share `least` of it."""
    shared = min(pixel_range[1], measured[1]) - max(pixel_range[0], measured[0])
    return shared >= 0.9 * (measured[1] - measured[0]) and shared >= least * (pixel_range[1] - pixel_range[0])
