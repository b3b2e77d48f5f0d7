"""Any image that people really have, as upright 8-bit grey or RGB."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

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


def read_image(store: Store, index: int, channels: int, image_size: int) -> Image.Image:
    """The image, at a resolution that is enough for any crop that ends as `image_size`."""
    mode = "L" if channels == 1 else "RGB"
    if isinstance(store, MemoryStore):
        pixels = store.pixels[index]
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert(mode)
    with _opened(store, index) as image:
        # JPEG decodes several times faster at a fraction of its size. The smallest crop is about a quarter as wide.
        image.draft(None, (4 * image_size, 4 * image_size))
        image.load()
        with contextlib.suppress(Exception):  # damaged EXIF data beside sound pixels is common
            ImageOps.exif_transpose(image, in_place=True)
        return _flatten(image).convert(mode)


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


def _flatten(image: Image.Image) -> Image.Image:
    """Eight bits and no transparency. `convert` alone clips deep images to white, and uncovers hidden colours."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        return Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
