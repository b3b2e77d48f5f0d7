import contextlib
import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch

from tests.data.files import labelled, make_folder, png, refusal, take, write
from zoo.data import check_unchanged, load_data
from zoo.errors import InputError


@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Training", "VALIDATION", "Test"), ("TRAIN", "Valid", "testing")]
)
def test_splits_are_found_under_their_usual_names(tmp_path, names):
    folders = make_folder(tmp_path, {f"{name}/{kind}": 3 for name in names for kind in ("cat", "dog")})
    data = load_data(str(tmp_path))
    for name, split in zip(names, (data.train, data.val, data.test), strict=True):
        expected = {n: folder.split("/")[1] for n, folder in enumerate(folders) if folder.startswith(name)}
        assert labelled(data, split) == expected
    assert [split.name for split in (data.train, data.val, data.test)] == ["train", "val", "test"]
    assert data.notice is None and data.arch is None


def test_one_folder_of_classes_is_split_by_seed_in_proportion(tmp_path):
    folders = make_folder(tmp_path, {"car": 60, "ship": 30, "train": 10})
    data = load_data(str(tmp_path), search=True)
    assert data.classes == ("car", "ship", "train") and data.test is None
    assert labelled(data, data.train, data.arch, data.val) == dict(enumerate(folders))
    counts = [np.bincount(split.labels).tolist() for split in (data.train, data.arch, data.val)]
    assert counts == [[48, 24, 8], [6, 3, 1], [6, 3, 1]]
    other = load_data(str(tmp_path), seed=1)
    assert labelled(data, data.val) != labelled(other, other.val)


def test_architecture_images_come_out_of_train_and_not_out_of_the_datas_own_val(tmp_path):
    make_folder(tmp_path, {"train/a": 10, "train/b": 10, "val/a": 2})
    data = load_data(str(tmp_path), search=True)
    assert (len(data.train), len(data.arch), set(labelled(data, data.val))) == (18, 2, {20, 21})
    assert set(labelled(data, data.train, data.arch)) == set(range(20))


def test_tiny_data_works_while_each_class_keeps_a_training_image(tmp_path):
    make_folder(tmp_path / "four", {"a": 3, "b": 1})
    data = load_data(str(tmp_path / "four"), search=True)
    assert (data.train.labels.tolist(), len(data.arch), len(data.val)) == ([0, 1], 1, 1)
    make_folder(tmp_path / "three", {"a": 2, "b": 1})
    assert "Add at least 1" in refusal(tmp_path / "three", search=True)


def test_clutter_changes_nothing(tmp_path):
    for name in ("clean", "messy/messy"):
        make_folder(tmp_path / name, {"train/a": 3, "train/b": 3, "val/a": 1})
    root = tmp_path / "messy" / "messy"
    for name in (
        *("train/.ipynb_checkpoints/1.png", "train/a/._0000.png", "train/a/@eaDir/1.png", "train/$RECYCLE.BIN/1.png"),
        *("../__MACOSX/messy/1.png", "train/a/Thumbs.db", "val/.DS_Store", "val/a/notes.txt", "../messy.tar"),
    ):
        write(root / name, b"not an image")
    (root / "val" / "empty").mkdir()
    (root / "train" / "a" / "up").symlink_to(root)
    (root / "train" / "loop").symlink_to(root / "train")
    os.mkfifo(root / "train" / "a" / "pipe.png")
    assert load_data(str(tmp_path / "messy")).identity == load_data(str(tmp_path / "clean")).identity


def test_names_may_hold_anything_and_images_may_be_nested_or_linked(tmp_path):
    root, decomposed = tmp_path / "my data [v2]", unicodedata.normalize("NFD", "café")
    make_folder(root, {"train/café": 1, "train/猫 and кот/2021/may": 1, f"val/{decomposed}": 1})
    write(tmp_path / "elsewhere" / os.fsdecode(b"caf\xe9 (1).PNG"), png(3))
    (root / "train" / "linked").symlink_to(tmp_path / "elsewhere")
    data = load_data(str(root))
    assert labelled(data, data.train, data.val) == {0: "café", 1: "猫 and кот", 2: "café", 3: "linked"}


def test_val_uses_the_training_sets_class_numbers(tmp_path):
    make_folder(tmp_path, {"train/a": 1, "train/b": 1, "train/c": 1, "val/c": 2})
    assert load_data(str(tmp_path)).val.labels.tolist() == [2, 2]


def test_images_that_are_left_out_are_mentioned(tmp_path):
    make_folder(tmp_path, {"train/a": 2, "train/b": 2, "train": 3, "val/a": 1, "test": 2, "extra/a": 1})
    data = load_data(str(tmp_path))
    assert data.test is None and len(data.train) == 4
    assert all(words in data.notice for words in ("3 image(s)", "cannot be scored", "extra"))


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        ({}, "has no images"),
        ({".": 3}, "no class folders"),
        ({"cat": 3}, "only one class, 'cat'"),
        ({"train": 3, "val": 3}, "train has images but no class folders"),
        ({"train/a": 2, "train/b": 2, "val": 2}, "val has images but no class folders"),
        ({"train/a": 2, "train/b": 2, "val/zebra": 1}, "lack: 'zebra'"),
        ({"train/a": 2, "train/b": 2, "test/new\nline": 1}, r"lack: 'new\nline'"),
        ({"train/a": 2, "val/a": 1, "validation/a": 1}, "more than one folder for a split: val, validation"),
        ({"val/a": 2, "test/a": 2}, "no train folder"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_refused(tmp_path, counts, words):
    make_folder(tmp_path, counts)
    assert words in refusal(tmp_path)


def test_neither_the_path_nor_the_listing_order_matters(tmp_path, monkeypatch):
    make_folder(tmp_path / "here", {"a": 9, "B": 9, "é/x": 5, "é/y": 5})
    shutil.copytree(tmp_path / "here", tmp_path / "far" / "away")
    first, scandir = load_data(str(tmp_path / "here"), search=True), os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: contextlib.nullcontext(list(scandir(path))[::-1]))
        patch.chdir(tmp_path)
        second = load_data("far/away/", search=True)
    check_unchanged(json.loads(json.dumps(first.identity)), second)
    assert (first.mean, first.std) == (second.mean, second.std)
    assert torch.equal(take(1, first, batch_size=16)[0].images, take(1, second, batch_size=16)[0].images)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda root: (root / "a").rename(root / "c"), {}, "new classes 'c'; missing classes 'a'"),
        (lambda root: (root / "a/0000.png").unlink(), {}, "class 'a' had 10 images and has 9"),
        (lambda root: (root / "a/0000.png").rename(root / "a/0.png"), {}, "renamed, replaced"),
        (lambda root: write(root / "a/0000.png", png(0, 9)), {}, "renamed, replaced"),
        (lambda root: None, {"seed": 1}, "--seed"),
        (lambda root: None, {"image_size": 16}, "image size was 8 and is 16"),
        (lambda root: None, {"search": True}, "arch images was 0 and is 2"),
    ],
)
def test_a_changed_data_set_is_refused_by_naming_the_difference(tmp_path, change, options, words):
    make_folder(tmp_path, {"a": 10, "b": 10})
    saved = load_data(str(tmp_path)).identity
    change(tmp_path)
    with pytest.raises(InputError, match=words):
        check_unchanged(saved, load_data(str(tmp_path), **options))
