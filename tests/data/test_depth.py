"""Images deeper than 8 bits share one range, which comes from the training images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.files import read_all, write
from zoo.data import load_data
from zoo.data.division import Past
from zoo.runs.seen import share_of

# From 0 to 1 over the whole data set. No single image spans that.
SHADES = np.random.default_rng(0).uniform(0, 0.5, (12, 16, 16)) + np.linspace(0, 0.5, 12)[:, None, None]
SHADES[0, 0, 0], SHADES[-1, 0, 0] = 0, 1


def tiffs(root, values):
    for number, each in enumerate(values):
        (folder := root / "train" / "ab"[number // 6]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(folder / f"{number:02}.tif")
    return str(root)


def as_read(data):
    order = np.argsort(np.concatenate([data.train.indices, data.val.indices]))
    return np.concatenate([read_all(data, split)[0] for split in (data.train, data.val)])[order].squeeze().astype(int)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (273, 313, "f4"),
        (0, 255, "u2"),
        (0, 4095, "u2"),
        (0, 1, "f4"),
        (0, 2, "f4"),
        (-1e-3, 1e-3, "f4"),
        (-1000, 3000, "i4"),
        (30000, 31000, ">u2"),
    ],
)
def test_every_image_is_read_on_the_data_sets_scale(tmp_path, low, high, dtype):
    data = load_data(tiffs(tmp_path, (low + (high - low) * SHADES).astype(dtype)))
    assert data.pixel_range == pytest.approx((low, high))
    assert np.abs(as_read(data) - 255 * SHADES).max() <= 1.5


@pytest.mark.parametrize(
    ("odd", "where"), [(np.nan, 0.3), (-9999, 0.3), (-3.4e38, 0.3), (np.inf, 0.01), (60000, 0.0005)]
)
def test_markers_and_hot_pixels_do_not_stretch_the_range(tmp_path, odd, where):
    values, mask = (273 + 40 * SHADES).astype("f4"), np.random.default_rng(1).random(SHADES.shape) < where
    values[mask] = odd
    data = load_data(tiffs(tmp_path, values))
    assert mask.any() and np.abs(as_read(data) - 255 * SHADES)[~mask].max() <= 4


def png_of_48_bits(values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff_of_48_bits(values, packed=False):
    content = zlib.compress(values.astype("<u2").tobytes()) if packed else values.astype("<u2").tobytes()
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if packed else 1, 262: 2, 273: 122, 277: 3, 278: 16, 279: len(content)}
    entries = b"".join(struct.pack("<HHII", tag, 3 + (tag in (273, 279)), 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + content


@pytest.mark.parametrize("encode", [png_of_48_bits, tiff_of_48_bits, lambda values: tiff_of_48_bits(values, True)])
def test_twelve_bit_colour_keeps_its_levels(tmp_path, encode):
    colour = np.stack([SHADES, SHADES[::-1], 1 - SHADES], -1)
    for number, each in enumerate(colour):
        write(tmp_path / "ab"[number // 6] / f"{number:02}.tif", encode((4095 * each).round()))
    assert np.abs(as_read(load_data(str(tmp_path))) - 255 * colour.transpose(0, 3, 1, 2)).max() <= 1


def test_test_images_do_not_move_the_range_and_8_bit_data_has_none(tmp_path):
    tiffs(tmp_path / "deep", (273 + 40 * SHADES).astype("f4"))
    (tmp_path / "deep" / "test" / "a").mkdir(parents=True)
    Image.fromarray(np.full((16, 16), 900, "f4")).save(tmp_path / "deep" / "test" / "a" / "hot.tif")
    assert load_data(str(tmp_path / "deep")).pixel_range == (273, 313)
    assert load_data(tiffs(tmp_path / "plain", (99 * SHADES).astype("u1"))).pixel_range is None


def test_trained_weights_keep_their_scale_while_it_suits_the_data(tmp_path):
    source = tiffs(tmp_path, (4095 * SHADES).astype("u2"))
    assert load_data(source, past=Past(pixel_range=(0, 5000))).pixel_range == (0, 5000)
    assert load_data(source, past=Past(pixel_range=(273, 313))).pixel_range == (0, 4095)
    # Weights with no range of their own took all 16 bits.
    assert load_data(source, past=Past(share_of(load_data(source)))).pixel_range == (0, 65535)
    assert np.array_equal(as_read(load_data(source, past=Past(resumed=True))), (4095 * SHADES).astype("u2") >> 8)
