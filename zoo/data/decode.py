"""Any image that people really have, as upright 8-bit grey or RGB."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from zoo.data.depth import PixelRange, to_bytes
from zoo.data.stores import FileStore, MemoryStore, ShardStore, Store
from zoo.errors import InputError
from zoo.util.console import printable

MAX_PIXELS = 80_000_000
# HEIC cannot be read. It is listed so that a phone's photos are reported instead of silently left out.
EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "jp2"}
    | {"ppm", "pgm", "pbm", "pnm", "heic", "heif"}
)
# Pillow picks a decoder by content, and would hand PostScript named .jpg to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"


class CorruptImage(InputError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        advice = "Replace or remove it, or pass --skip-corrupt to skip such files."
        return printable(f"cannot read image {self.path}: {self.reason}. {advice}")


def is_image_name(name: str) -> bool:
    stem, _, extension = name.rpartition(".")
    return bool(stem) and extension.lower() in EXTENSIONS


def read_image(
    store: Store, index: int, channels: int, image_size: int, pixel_range: PixelRange | None = None
) -> Image.Image:
    """The image, at a resolution that is enough for any crop that ends as `image_size`."""
    mode = "L" if channels == 1 else "RGB"
    if isinstance(store, MemoryStore):
        return _from_values(store.pixels[index], pixel_range).convert(mode)
    with _opened(store, index) as image:
        if _is_deep(image) and (pixel_range or len(image.getbands()) == 1):
            return _from_values(_deep_values(store, index, image), pixel_range).convert(mode)
        # JPEG decodes several times faster at a fraction of its size. The smallest crop is about a quarter as wide.
        image.draft(None, (4 * image_size, 4 * image_size))
        return _on_white(_upright(image)).convert(mode)


def read_deep(store: Store, index: int) -> np.ndarray | None:
    """The values of an image that is deeper than 8 bits, as (height, width, 1 or 3). None for any other."""
    if isinstance(store, MemoryStore):
        return None if store.pixels.dtype == np.uint8 else store.pixels[index]
    with _opened(store, index) as image:
        return _deep_values(store, index, image)[..., :3] if _is_deep(image) else None


def read_header(store: Store, index: int) -> tuple[int, int, int]:
    """The image's width and height as it is stored, and its channels, 1 or 3."""
    if isinstance(store, MemoryStore):
        return store.pixels.shape[2], store.pixels.shape[1], store.pixels.shape[3]
    with _opened(store, index) as image:
        if image.mode in ("P", "PA"):
            palette = image.getpalette() or []
            grey = palette[0::3] == palette[1::3] == palette[2::3]
        else:
            grey = Image.getmodebase(image.mode) == "L"
        return image.width, image.height, 1 if grey else 3


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextlib.contextmanager
def _opened(store: FileStore | ShardStore, index: int) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata, once for each such file in every epoch.
        with warnings.catch_warnings(), store.open(index) as file:
            warnings.simplefilter("ignore")
            image = Image.open(file, formats=_formats())
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except MemoryError:
        raise
    except Exception as error:  # decoders raise anything from SyntaxError to struct.error
        raise CorruptImage(store.path(index), _reason(error, int(store.sizes[index]))) from None


def _reason(error: Exception, size: int) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or is none of {', '.join(_formats())}" if size else "the file is empty"
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # damaged EXIF data beside sound pixels is common
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    """`convert` alone would uncover the colours that transparency hides."""
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _is_deep(image: Any) -> bool:
    colour = image.format in ("PNG", "TIFF") and any(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in image.tile[:1])
    return colour or image.mode.startswith(("I", "F"))


def _for_low_bytes(tile: Any) -> Any:
    mode = _raw_mode(tile)
    mode = mode[:-1] + ("L" if mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big") else "B")
    arguments = (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def _deep_values(store: FileStore | ShardStore, index: int, image: Image.Image) -> np.ndarray:
    values = np.atleast_3d(np.asarray(_upright(image)))
    if values.shape[2] == 1:
        return values
    # Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
    with store.open(index) as file:
        again: Any = Image.open(file, formats=_formats())
        again.tile = list(map(_for_low_bytes, again.tile))
        return values.astype(np.uint16) << 8 | np.asarray(_upright(again))


def _from_values(values: np.ndarray, pixel_range: PixelRange | None) -> Image.Image:
    pixels = to_bytes(values[..., :3], pixel_range)
    if values.shape[2] == 4:  # Opacity always spans its 16 bits.
        return _on_white(Image.fromarray(np.dstack([pixels, to_bytes(values[..., 3], None)])))
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
