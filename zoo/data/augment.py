"""Crops, flips, turns and RandAugment, driven by numbers that the caller draws and never by a global generator."""

import contextlib
import functools
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from zoo.errors import InputError

SMALL = 64  # up to this size a crop is a shift; above it, a random resized crop
_CENTRE = 0.875  # the share of a large image's shorter side that evaluation sees
_RESAMPLE = Image.Resampling.BILINEAR
_RAND_AUGMENT = re.compile(r"rand(-((m|mmax)\d+|n\d{1,2}|inc[01]|(mstd|p)\d+(\.\d+)?|t(weights|3a|3aw)))*")


@dataclass(frozen=True)
class Augment:
    """`flip=None` leaves it to the data set: digits are not flipped. `rand_augment` is timm's config string.

    `shift` is the most pixels that a small image moves, with its edges mirrored. None is `max_shift`, with black.
    `turn` rotates images by quarter turns.
    """

    crop: bool = True
    flip: bool | None = None
    rand_augment: str | None = None
    shift: int | None = None
    turn: bool = False

    def __post_init__(self) -> None:
        if self.rand_augment is not None and not _is_rand_augment(self.rand_augment):
            raise InputError(
                f"{self.rand_augment!r} is not a RandAugment setting. Write one like rand-m9-n2-mstd0.5: 'rand', then "
                "any of mN, nN, pX (0 to 1), mstdX, mmaxN, inc0, inc1, tweights, t3a and t3aw, joined by dashes."
            )


def _is_rand_augment(config: object) -> bool:
    # timm passes over a section that it cannot parse, so a typo would silently train with the defaults.
    if not isinstance(config, str) or not _RAND_AUGMENT.fullmatch(config):
        return False
    from timm.data.auto_augment import rand_augment_transform

    transform = rand_augment_transform(config, {})  # timm writes into the dict, and makes none itself.
    enough_ops = transform.choice_weights is None or transform.num_layers <= np.count_nonzero(transform.choice_weights)
    return bool(enough_ops and transform.ops[0].prob <= 1)


def centre_share(size: int) -> float:
    return 1.0 if size <= SMALL else _CENTRE


def centre_crop(image: Image.Image, size: int) -> Image.Image:
    width, height = image.size
    side = min(width, height) * centre_share(size)
    left, top = (width - side) / 2, (height - side) / 2
    return image.resize((size, size), _RESAMPLE, box=(left, top, left + side, top + side))


def random_resized_crop(image: Image.Image, size: int, rng: np.random.Generator) -> Image.Image:
    """8% to 100% of the area, at 3:4 to 4:3. torchvision's and timm's own draw from global generators."""
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
            return image.resize((size, size), _RESAMPLE, box=(left, top, left + width, top + height))
    return centre_crop(image, size)


def max_shift(size: int) -> int:
    """CIFAR's usual 4 px in 32. Less for 28 px, whose short runs a larger shift only slows."""
    return size // 8 if size >= 32 else size // 14


def shift(pixels: np.ndarray, draws: np.ndarray, most: int | None = None) -> np.ndarray:
    """Moves each NHWC image by its own pair of uniform draws. `most` is as `Augment.shift`."""
    count, size = pixels.shape[:2]
    pad = max_shift(size) if most is None else min(most, size - 1)
    padded = np.pad(pixels, ((0, 0), (pad, pad), (pad, pad), (0, 0)), "constant" if most is None else "reflect")
    top, left = (draws * (2 * pad + 1)).astype(np.int64).T
    windows = sliding_window_view(padded, pixels.shape[1:], axis=(1, 2, 3))
    return windows[np.arange(count), top, left, 0]


def rand_augment(pixels: np.ndarray, config: str, mean: tuple[float, ...], draws: np.ndarray) -> None:
    """Applies timm's RandAugment in place to each NHWC image, seeded by that image's uniform draw."""
    transform = _rand_augment_transform(config, tuple(round(255 * value) for value in mean))
    planes = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    with _borrowed_generators():
        for plane, seed in zip(planes, (draws * 2**32).astype(np.int64).tolist(), strict=True):
            random.seed(seed)
            np.random.seed(seed ^ 0x5BD1E995)
            plane[...] = np.asarray(transform(Image.fromarray(plane)))


@functools.lru_cache(maxsize=8)
def _rand_augment_transform(config: str, fill: tuple[int, ...]) -> Callable[[Image.Image], Image.Image]:
    from timm.data.auto_augment import rand_augment_transform

    return rand_augment_transform(config, {"img_mean": fill})


@contextlib.contextmanager
def _borrowed_generators() -> Iterator[None]:
    """timm can draw only from Python's and NumPy's global generators, so they are put back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@dataclass(frozen=True)
class Framing:
    """A trained model's crop, in timm's modes: `center` fills, `border` fits, `squash` stretches. `share` is kept."""

    height: int
    width: int
    share: float
    interpolation: str = "bilinear"
    mode: str = "center"

    @classmethod
    def of_training(cls, size: int) -> "Framing":
        return cls(size, size, centre_share(size))

    @classmethod
    def of_config(cls, cfg: Mapping[str, Any], height: int, width: int) -> "Framing":
        """From a `pretrained_cfg`. What that leaves out is what timm would take."""
        interpolation = (cfg.get("interpolation") or "bicubic").replace("random", "bilinear")
        return cls(height, width, cfg.get("crop_pct") or 0.875, interpolation, cfg.get("crop_mode") or "center")

    def kept(self, width: int, height: int) -> float:
        """The share of such an image's area that the crop keeps."""
        ratio = width * self.height / (height * self.width)
        stretch = {"center": min(ratio, 1 / ratio), "border": max(ratio, 1 / ratio), "squash": 1}[self.mode]
        return min(1, self.share) * min(1, self.share * stretch)

    def apply(self, image: Image.Image, mean: tuple[float, ...]) -> Image.Image:
        width, height = float(image.width), float(image.height)
        if self.mode != "squash":
            fit, aspect = max if self.mode == "border" else min, self.width / self.height
            width, height = fit(width, height * aspect), fit(height, width / aspect)
        width, height = width * self.share, height * self.share
        seen = min(width, image.width), min(height, image.height)
        left, top = (image.width - seen[0]) / 2, (image.height - seen[1]) / 2
        size = max(1, round(self.width * seen[0] / width)), max(1, round(self.height * seen[1] / height))
        box = left, top, left + seen[0], top + seen[1]
        image = image.resize(size, Image.Resampling[self.interpolation.upper()], box=box)
        if size == (self.width, self.height):
            return image
        fill = tuple(min(255, max(0, round(255 * value))) if self.mode == "border" else 0 for value in mean)
        frame = Image.new(image.mode, (self.width, self.height), fill)
        frame.paste(image, ((self.width - size[0]) // 2, (self.height - size[1]) // 2))
        return frame
