"""No image counts in a score if the same bytes were trained on."""

import shutil

import numpy as np
import pytest

from tests.data.files import labelled, make_folder, make_shard, png, refusal, write
from zoo.data import load_data
from zoo.data.division import Past, divide
from zoo.data.load import open_source
from zoo.data.stores import FileStore
from zoo.runs.seen import share_of


def held(data):
    return {
        name: set(labelled(data, split)) for name in ("train", "arch", "val", "test") if (split := getattr(data, name))
    }


@pytest.mark.parametrize("copy", [shutil.copytree, lambda source, link: link.symlink_to(source)])
@pytest.mark.parametrize("split", ["val", "test"])
def test_a_split_that_copies_train_is_left_out(tmp_path, split, copy):
    make_folder(tmp_path, {"train/a": 10, "train/b": 10})
    copy(tmp_path / "train", tmp_path / split)
    data = load_data(str(tmp_path))
    assert (data.test, len(data.train), len(data.val), data.left_out) == (None, 18, 2, {split: 20})
    assert not held(data)["val"] & held(data)["train"] and f"20 {split} images" in data.notice


def test_copies_under_other_names_and_labels_are_left_out_and_counted(tmp_path):
    make_folder(tmp_path, {"train/a": 10, "train/b": 10, "val/a": 2, "test/b": 2})
    for name, number in (("val/b/x.jpg", 0), ("test/a/y.png", 15), ("test/a/z.png", 20)):
        write(tmp_path / name, png(number))
    data = load_data(str(tmp_path), search=True)
    assert (held(data)["val"], held(data)["test"], data.left_out) == ({20, 21}, {22, 23}, {"val": 1, "test": 2})


def test_shards_and_arrays_are_checked_too(tmp_path):
    make_shard(tmp_path / "shards" / "train.tar", {n: n % 2 for n in range(20)})
    make_shard(tmp_path / "shards" / "test.tar", {n: n % 2 for n in range(18, 24)})
    assert held(load_data(str(tmp_path / "shards")))["test"] == {20, 21, 22, 23}
    x, y = np.random.default_rng(0).integers(0, 256, (24, 8, 8), np.uint8), np.arange(24) % 2
    np.savez(tmp_path / "a.npz", x_train=x[:20], y_train=y[:20], x_test=x[18:], y_test=y[18:])
    assert load_data(str(tmp_path / "a.npz")).test.indices.tolist() == [2, 3, 4, 5]


def test_a_held_out_image_takes_its_copies_out_of_training(tmp_path):
    for number in range(40):
        for name in (f"{number}.png", f"{number} (copy).png"):
            write(tmp_path / "ab"[number % 2] / name, png(number))
    data = load_data(str(tmp_path), search=True)
    found = held(data)
    assert len(data.val) == 8 and not found["val"] & (found["train"] | found["arch"])
    assert set().union(*found.values()) == set(range(40))


def test_data_with_nothing_new_to_score_is_refused(tmp_path):
    for number in range(10):
        write(tmp_path / "ab"[number % 2] / f"{number}.png", png(number % 2))
    assert "Add images that differ" in refusal(tmp_path)


def test_files_that_differ_only_at_one_end_are_no_copies_and_other_sizes_are_not_opened(tmp_path, monkeypatch):
    make_folder(tmp_path, {"train/a": 2, "train/b": 2}, size=4)
    for name, end in (("train/a/big.png", b"1"), ("val/a/big.png", b"2")):
        write(tmp_path / name, png(7) + bytes(20_000) + end)
    source, opened, original = open_source(str(tmp_path)), set(), FileStore.open
    monkeypatch.setattr(FileStore, "open", lambda store, at: opened.add(store.names[at]) or original(store, at))
    assert divide(source, 0, False, Past()).left_out == {} and opened == {"a/big.png"}


@pytest.mark.parametrize("search", [False, True])
def test_weights_keep_their_held_out_images_under_any_seed_and_name(tmp_path, search):
    make_folder(tmp_path / "first", {"a": 30, "b": 30})
    first = load_data(str(tmp_path / "first"), seed=3, search=search)
    past = Past(share_of(first))
    for number in range(60):
        write(tmp_path / "second" / "xy"[number >= 30] / f"{99 - number}.png", png(number))
    assert held(load_data(str(tmp_path / "second"), search=not search, past=past))["val"] == held(first)["val"]

    for number in range(60, 100):  # A new class.
        write(tmp_path / "second" / "z" / f"{number}.png", png(number))
    grown = load_data(str(tmp_path / "second"), past=past)
    assert held(grown)["val"] & set(range(60)) == held(first)["val"] and np.bincount(grown.val.labels).tolist() == [
        3,
        3,
        4,
    ]


def test_weights_that_know_every_image_cannot_be_validated_on_them(tmp_path):
    make_folder(tmp_path, {"train/a": 10, "train/b": 10, "val/a": 2})
    past = Past(share_of(load_data(str(tmp_path))))
    assert "--scratch" in refusal(tmp_path / "train", past=past)
