import os
import shutil
import tarfile

import pytest

from tests.data.files import labelled, make_shard, make_tar, png, read_all, refusal, write
from zoo.data import load_data, tar_index
from zoo.errors import InputError


def thirds(first, last):
    return {number: str(number % 3) for number in range(first, last)}


def everything(source, **options):
    data = load_data(str(source), **options)
    return labelled(data, data.train, data.val)


@pytest.mark.parametrize("pattern", ["", "*.tar", "s-{008..011}.tar", "s-0{08,09,1?}.tar"])
def test_shards_are_given_as_a_folder_a_glob_or_braces(tmp_path, pattern):
    for number in range(4):
        make_shard(tmp_path / f"s-{number + 8:03}.tar", thirds(5 * number, 5 * number + 5))
    write(tmp_path / "._s-008.tar", b"resource fork")
    assert everything(tmp_path / pattern) == thirds(0, 20)


@pytest.mark.parametrize("name", ["set-{}-0.tar", "{}/0.tar"])
def test_splits_come_from_the_shards_names_and_not_from_their_place(tmp_path, name):
    root = tmp_path / "test" / "val"
    own = {"Train": thirds(0, 9), "validation": {20: "2"}, "test": thirds(30, 33)}
    for split, samples in own.items():
        make_shard(root / name.format(split), samples)
    data = load_data(str(root))
    assert [labelled(data, split) for split in (data.train, data.val, data.test)] == list(own.values())
    assert load_data(str(shutil.copytree(root, tmp_path / "copy"))).identity == data.identity


def test_numbers_are_kept_and_names_are_sorted(tmp_path):
    numbered = load_data(str(make_shard(tmp_path / "n.tar", {0: 10, 1: 2, 2: "010", 3: 2})))
    assert len(numbered.classes) == 11 and sorted(numbered.train.store.labels) == [2, 2, 10, 10]
    assert load_data(str(make_shard(tmp_path / "w.tar", {0: "dog", 1: "chat é", 2: "dog"}))).classes == (
        "chat é",
        "dog",
    )


def test_samples_are_read_as_tools_write_them(tmp_path):
    long = "./v1.0/" + "long" * 40
    path = make_tar(
        tmp_path / "a.tar",
        [
            (f"{long}.mask.png", png(99)),
            (f"{long}.PNG", png(0)),
            ("1.cls", b"\xef\xbb\xbf1\r\n"),
            ("._1.jpg", b"resource fork"),
            ("1.json", b'{"label": 0}'),
            ("1.jpg", png(1)),
            ("2.png", png(2)),
            ("2.json", b'{"label": 1}'),
            ("README.md", b"words"),
            (f"{long}.cls", b"0"),
            ("3.png", png(3)),
        ],
    )
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("3.cls")
        link.type, link.linkname = tarfile.LNKTYPE, "1.cls"
        archive.addfile(link)
    assert everything(path) == {0: "0", 1: "1", 2: "1", 3: "1"}


def test_unlabelled_test_shards_are_left_out_with_a_notice(tmp_path):
    make_shard(tmp_path / "train.tar", thirds(0, 9))
    make_shard(tmp_path / "test.tar", {20: -1})
    data = load_data(str(tmp_path))
    assert data.test is None and "test shards" in data.notice


@pytest.mark.parametrize("extra", [0, 100, 600, 1024])
def test_a_shard_cut_short_is_refused_or_used_up_to_the_cut(tmp_path, extra):
    path = make_shard(tmp_path / "a.tar", thirds(0, 9))
    os.truncate(path, 6 * 2048 + extra)
    assert f"{path} is cut short" in refusal(path)
    assert everything(path, skip_corrupt=True) == thirds(0, 6)
    assert "first 6 images" in load_data(str(path), skip_corrupt=True).notice


def test_a_corrupt_member_is_named_with_its_shard(tmp_path):
    make_shard(tmp_path / "train.tar", thirds(0, 3))
    make_shard(tmp_path / "val-0.tar", thirds(3, 5))
    make_tar(tmp_path / "val-1.tar", [("7.jpg", b"junk"), ("7.cls", b"0")])
    data = load_data(str(tmp_path))
    with pytest.raises(InputError, match=r"val-1\.tar:7\.jpg.*--skip-corrupt"):
        read_all(data, data.val)


@pytest.mark.parametrize(
    ("make", "pattern", "words"),
    [
        (lambda root: make_shard(root / "val.tar", {9: 7}), "", "lack: '7', first at"),
        (lambda root: make_shard(root / "b.tar.gz", {9: 0}, "w:gz"), "", "b.tar.gz is compressed"),
        (lambda root: make_tar(root / "b.tar", [("cat/1.png", png(1))]), "", "b.tar:cat/1.png has no label"),
        (lambda root: make_tar(root / "b.tar", [("1.png", png(1))] * 2), "", "1.png twice"),
        (lambda root: make_tar(root / "b.tar", [("1.txt", b"")]), "b.tar", "no labelled images"),
        (lambda root: make_shard(root / "b.tar", {9: 10**12}), "", "limit of 1,000,000 classes"),
        (lambda root: make_shard(root / "val.tar", {9: 0}), "val.tar", "training shards too"),
        (lambda root: write(root / "b.zip", b"PK"), "b.zip", "not a tar shard"),
        (lambda root: write(root / "b.tar", b""), "", "b.tar is cut short or is no tar file"),
        (lambda root: None, "a{0..1}.tar", "a1.tar. Check the pattern"),
        (lambda root: None, "a{0..99999999999}.tar", "limit of 100,000 shards"),
    ],
)
def test_shards_that_cannot_be_trained_on_are_refused(tmp_path, make, pattern, words):
    make_shard(tmp_path / "a0.tar", thirds(0, 9))
    make(tmp_path)
    assert words in refusal(tmp_path / pattern)


def test_a_shard_is_scanned_again_only_if_it_or_its_index_changed(tmp_path, monkeypatch):
    scans, scan = [], tar_index._scan
    monkeypatch.setattr(tar_index, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(tar_index, "_scan", lambda path: scans.append(path) or scan(path))
    path = make_shard(tmp_path / "a.tar", thirds(0, 9))
    assert everything(path) == everything(path) == thirds(0, 9) and len(scans) == 1
    (index,) = tar_index.cache_folder().rglob("*.json")
    index.write_text("{")
    assert everything(path) == thirds(0, 9) and len(scans) == 2
    make_shard(path, thirds(10, 19))
    assert everything(path) == thirds(10, 19) and len(scans) == 3
    monkeypatch.setenv("ZOO_DATA", str(path / "cannot be made"))
    assert everything(path) == thirds(10, 19)
