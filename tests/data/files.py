"""Small data sets on disk, and ways to read them back."""

import contextlib
import io
import itertools
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from zoo.data import eval_batches, load_data, train_batches
from zoo.errors import InputError


def png(number, size=8):
    """Noise whose top left pixel tells the image's number."""
    pixels = np.random.default_rng(number).integers(0, 256, (size, size, 3), np.uint8)
    pixels[0, 0] = number % 256, number // 256, 0
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def numbers(images):
    return (images[:, 0, 0, 0].long() + 256 * images[:, 1, 0, 0].long()).tolist()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def make_folder(root, counts, size=8):
    """`counts` maps a relative folder to its number of images. Returns the folder of each image number."""
    folders = [folder for folder, count in counts.items() for _ in range(count)]
    for number, folder in enumerate(folders):
        write(root / folder / f"{number:04}.png", png(number, size))
    return folders


def make_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def make_shard(path, samples, mode="w"):
    """`samples` maps an image number to its label."""
    pairs = ([(f"{n:04}.png", png(n)), (f"{n:04}.cls", str(label).encode())] for n, label in samples.items())
    return make_tar(path, itertools.chain.from_iterable(pairs), mode)


def read_all(data, split):
    batches = list(eval_batches(data, split, batch_size=64, workers=0))
    return torch.cat([batch.images for batch in batches]), torch.cat([batch.labels for batch in batches])


def labelled(data, *splits):
    """The class name of each image number in the splits."""
    pairs = (read_all(data, split) for split in splits)
    return {
        n: data.classes[label] for images, labels in pairs for n, label in zip(numbers(images), labels, strict=True)
    }


def take(count, data, split=None, **options):
    with contextlib.closing(
        train_batches(data, split or data.train, **{"seed": 0, "workers": 0, **options})
    ) as batches:
        return list(itertools.islice(batches, count))


def refusal(source, **options):
    """The message with which the source is refused, which must be one line."""
    with pytest.raises(InputError) as caught:
        load_data(str(source), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
