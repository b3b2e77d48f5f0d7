import dataclasses
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import zoo.data
from tests.data.files import read_all, refusal, take
from zoo.data import load_data, to_device
from zoo.errors import InputError

FOLDER = Path(zoo.data.__file__).parent / "sample"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def test_sample_is_balanced_and_says_what_it_is(sample):
    for split, each in ((sample.train, 700), (sample.arch, 50), (sample.val, 50), (sample.test, 200)):
        assert np.bincount(split.labels).tolist() == [each] * 10
    assert (sample.channels, sample.image_size, sample.classes[9]) == (1, 28, "Ankle boot")
    assert "sample" in sample.notice and "--data" in sample.notice


def test_no_image_is_in_two_splits(sample):
    splits = (sample.train, sample.arch, sample.val, sample.test)
    assert len({image.numpy().tobytes() for split in splits for image in read_all(sample, split)[0]}) == 10_000


def test_seed_picks_the_held_out_images_and_search_does_not_move_val(sample):
    fixed = load_data("sample")
    assert fixed.arch is None and len(fixed.train) == 7500
    assert np.array_equal(fixed.val.indices, sample.val.indices)
    assert len(np.intersect1d(load_data(seed=-1).val.indices, fixed.val.indices)) < 100


def test_sample_is_small_and_carries_its_licence():
    assert (FOLDER / "fashion-mnist.npz").stat().st_size <= 5_000_000
    assert "Zalando SE" in (FOLDER / "LICENSE.txt").read_text()


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_script_makes_the_committed_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make_sample.py", "--output", str(tmp_path / "made.npz")])
    runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_sample.py"), run_name="__main__")
    with np.load(tmp_path / "made.npz") as made, np.load(FOLDER / "fashion-mnist.npz") as committed:
        assert made.files == committed.files
        assert all(np.array_equal(made[key], committed[key]) for key in made.files)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("channels", [1, 3])
def test_to_device_normalises_with_the_datas_current_statistics(device, channels):
    data = load_data(channels=channels)
    (batch,) = take(1, data, batch_size=512, pin_memory=True, workers=1 if device == "cuda" else 0)
    assert (batch.images.dtype, batch.labels.dtype) == (torch.uint8, torch.int64)
    assert batch.images.is_pinned() == torch.accelerator.is_available()
    images, labels = to_device(batch, data, device)
    assert abs(images.mean()) < 0.1 and abs(images.std() - 1) < 0.1
    assert images.stride() == (784 * channels, 1, 28 * channels, channels) and labels.device.type == device

    mean, std = (0.1, 0.2, 0.3)[:channels], (0.5, 0.25, 2.0)[:channels]
    images, _ = to_device(batch, dataclasses.replace(data, mean=mean, std=std), device)
    expected = (batch.images / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    torch.testing.assert_close(images.cpu(), expected)


def test_statistics_that_do_not_fit_the_channels_are_refused(sample):
    with pytest.raises(InputError, match="1 channel"):
        dataclasses.replace(sample, mean=(0.5,) * 3, std=(0.5,) * 3)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("cifar1", {}, "did you mean cifar10?"),
        ("no/such/folder", {}, "'no/such/folder' is neither a path"),
        ("", {}, "neither a path"),
        ("s3://bucket/train-{0..9}.tar", {}, "not a local path"),
        ("sample", {"channels": 2}, "not 2"),
        ("sample", {"image_size": 0}, "--image-size"),
        ("sample", {"image_size": 10**6}, "8,192"),
    ],
)
def test_bad_arguments_are_refused(source, options, words):
    assert words in refusal(source, **options)
