import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from tests.data.files import make_folder, numbers, png, read_all, refusal, take, write
from zoo.data import Augment, eval_batches, load_data
from zoo.errors import InputError

RAMP = np.add.outer(np.arange(16) * 4, np.arange(16) * 12).astype(np.uint8)
GREY = Image.fromarray(RAMP)
COLOUR = Image.fromarray(np.stack([RAMP, RAMP.T, 255 - RAMP], -1))
DEEP = RAMP.astype(np.uint16) * 257
WHITE = Image.new("RGB", (16, 16), "white")


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(COLOUR.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def claiming(side):
    content = png(0)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


FINE = {"quality": 100, "subsampling": 0}
KINDS = {
    "png named.jpg": (lambda: saved(COLOUR, "PNG"), COLOUR),
    "grey.JPEG": (lambda: saved(GREY, "JPEG", **FINE), GREY),
    "cmyk.jpg": (lambda: saved(COLOUR.convert("CMYK"), "JPEG", **FINE), COLOUR),
    "cmyk.tif": (lambda: saved(COLOUR.convert("CMYK"), "TIFF"), COLOUR),
    "palette.png": (lambda: saved(COLOUR.quantize(256), "PNG"), COLOUR),
    "animated.gif": (lambda: saved(COLOUR, "GIF", save_all=True, append_images=[WHITE]), COLOUR),
    "opaque.png": (lambda: saved(COLOUR.convert("RGBA"), "PNG"), COLOUR),
    "clear.png": (lambda: saved(Image.new("RGBA", (16, 16), (9, 99, 9, 0)), "PNG"), WHITE),
    "clear palette.png": (lambda: saved(Image.new("P", (16, 16)), "PNG", transparency=0), WHITE),
    "grey alpha.png": (lambda: saved(GREY.convert("LA"), "PNG"), GREY),
    "one bit.png": (lambda: saved(WHITE.convert("1"), "PNG"), WHITE),
    "16 bit.png": (lambda: saved(Image.fromarray(DEEP), "PNG"), GREY),
    "16 bit big-endian.tiff": (lambda: saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY),
    "16 bit.pgm": (lambda: b"P5 16 16 65535\n" + DEEP.astype(">u2").tobytes(), GREY),
    "float.tif": (lambda: saved(Image.fromarray(RAMP / np.float32(255)), "TIFF"), GREY),
    "turned.jpg": (lambda: turned("JPEG", **FINE), COLOUR),
    "turned.webp": (lambda: turned("WEBP", lossless=True), COLOUR),
    "turned.tif": (lambda: turned("TIFF"), COLOUR),
    "bad exif.jpg": (lambda: saved(COLOUR, "JPEG", exif=b"Exif\0\0garbage!", **FINE), COLOUR),
    "plain.bmp": (lambda: saved(COLOUR, "BMP"), COLOUR),
    "one pixel.png": (lambda: saved(WHITE.resize((1, 1)), "PNG"), WHITE),
    "large.jpg": (lambda: saved(COLOUR.resize((1600, 1600), Image.Resampling.NEAREST), "JPEG", **FINE), COLOUR),
}
CORRUPT = {
    "empty": (b"", "the file is empty"),
    "text": (b"<html>404</html>", "damaged"),
    "cut short": (saved(COLOUR, "JPEG", **FINE)[:-60], "truncated"),
    "postscript": (saved(COLOUR, "EPS"), "is none of"),
    "broken link": (None, "No such file"),
}


def with_val_file(root, name, content, **options):
    make_folder(root, {"train/a": 1, "train/b": 1}, size=16)
    path = write(root / "val" / "a" / name, content or b"")
    if content is None:
        path.unlink()
        path.symlink_to("gone")
    return load_data(str(root), **options), str(path)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_image_reads_as_a_viewer_shows_it(tmp_path, name, mode):
    make, expected = KINDS[name]
    data, _ = with_val_file(tmp_path, name, make(), channels=len(mode))
    image = read_all(data, data.val)[0][0].permute(1, 2, 0).squeeze().numpy()
    assert np.abs(image.astype(int) - np.asarray(expected.convert(mode))).max() <= 3


@pytest.mark.parametrize(
    ("images", "channels", "size"),
    [
        ([GREY, GREY.convert("LA"), GREY.convert("P"), Image.fromarray(DEEP)], 1, 16),
        ([GREY, GREY, GREY, COLOUR.quantize(8)], 3, 16),
        ([COLOUR.resize(shape) for shape in ((96, 96), (96, 128), (128, 96), (400, 400))], 3, 96),
        ([COLOUR.resize(shape) for shape in ((500, 375), (240, 320), (3000, 1), (400, 400))], 3, 224),
    ],
)
def test_channels_and_size_come_from_the_data(tmp_path, images, channels, size):
    for number, image in enumerate(images):
        write(tmp_path / "ab"[number % 2] / f"{number}.png", saved(image, "PNG"))
    data = load_data(str(tmp_path))
    assert len(data.mean) == len(data.std) == channels
    for split in (data.train, data.val):
        assert take(1, data, split, batch_size=4)[0].images.shape == (4, channels, size, size)


@pytest.mark.parametrize("kind", CORRUPT)
def test_corrupt_image_is_reported_by_path_on_one_line(tmp_path, kind):
    content, words = CORRUPT[kind]
    data, path = with_val_file(tmp_path, "bad.jpg", content)
    for read in (lambda: read_all(data, data.val), lambda: take(1, data, data.val, batch_size=1, workers=1)):
        with pytest.raises(InputError) as caught:
            read()
        message = str(caught.value)
        assert path in message and words in message and "--skip-corrupt" in message and "\n" not in message


@pytest.mark.parametrize("side", [9000, 12_000, 100_000])
def test_image_past_the_pixel_limit_is_refused_without_being_decoded(tmp_path, monkeypatch, side):
    data, _ = with_val_file(tmp_path, "huge.png", claiming(side))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"huge\.png.*limit of 80,000,000 pixels"):
        read_all(data, data.val)


def test_training_substitutes_for_corrupt_files_in_the_same_way_on_any_ranks(tmp_path):
    make_folder(tmp_path, {"train/a": 4, "train/b": 3, "val/a": 1})
    path = str(write(tmp_path / "train" / "b" / "bad.png", b"junk"))
    assert path in refusal(tmp_path)
    data = load_data(str(tmp_path), skip_corrupt=True)
    options = {"batch_size": 8, "augment": Augment(crop=False, flip=False)}
    ranks = [take(6, data, rank=rank, world_size=2, workers=rank, **options) for rank in range(2)]
    for whole, left, right in zip(take(6, data, **options), *ranks, strict=True):
        assert set(whole.skipped) == {path} and whole.skipped == left.skipped + right.skipped
        assert torch.equal(whole.images, torch.cat([left.images, right.images]))
        assert whole.labels.tolist() == [int(number >= 4) for number in numbers(whole.images)]


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (8, 0)])
def test_evaluation_leaves_out_and_counts_corrupt_files(tmp_path, batch_size, workers):
    make_folder(tmp_path, {"train/a": 1, "train/b": 1, "val/a": 1, "val/b": 1})
    path = str(write(tmp_path / "val" / "a" / "bad.png", b"junk"))
    data = load_data(str(tmp_path), skip_corrupt=True)
    batches = list(eval_batches(data, data.val, batch_size=batch_size, workers=workers))
    assert numbers(torch.cat([batch.images for batch in batches])) == [2, 3]
    assert torch.cat([batch.labels for batch in batches]).tolist() == [0, 1]
    assert [skipped for batch in batches for skipped in batch.skipped] == [path]


def test_skipping_gives_up_when_nothing_can_be_read(tmp_path):
    make_folder(tmp_path, {"a": 3, "b": 3})
    data = load_data(str(tmp_path), skip_corrupt=True)
    for path in tmp_path.rglob("*.png"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="100 train images in a row"):
        take(1, data, batch_size=2)
    assert "none of the 6 training images" in refusal(tmp_path, skip_corrupt=True)
