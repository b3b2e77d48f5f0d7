"""torchvision's data sets, as small files in their real formats, with torchvision's tables pointed at those."""

import functools
import gzip
import hashlib
import http.server
import multiprocessing
import pickle
import socket
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

from tests.data.files import make_tar, read_all, refusal, write
from zoo.data import cache, load_data, named

DEBIAN = Path("/usr/share/datasets")
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 3, 32, 32), np.uint8)
LABELS = np.arange(40) % 10


def md5(content):
    return hashlib.md5(content).hexdigest()


def idx_files(packed):
    files = {}
    for prefix, part in (("train", slice(30)), ("t10k", slice(30, 40))):
        for kind, array in (("images-idx3", PIXELS[part, 0, :28, :28]), ("labels-idx1", LABELS[part])):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()
            files[f"{prefix}-{kind}-ubyte{'.gz' * packed}"] = gzip.compress(content) if packed else content
    return files


def cifar_files(dataset, monkeypatch):
    key = "labels" if dataset is datasets.CIFAR10 else "fine_labels"
    files = {"meta": pickle.dumps({dataset.meta["key"]: list("abcdefghij")})}
    for name, part in (("train", slice(30)), ("test", slice(30, 40))):
        files[name] = pickle.dumps({"data": PIXELS[part].reshape(-1, 3072), key: LABELS[part].tolist()})
        monkeypatch.setattr(dataset, f"{name}_list", [[name, md5(files[name])]])
    monkeypatch.setattr(dataset, "meta", dataset.meta | {"filename": "meta", "md5": md5(files["meta"])})
    return files


def write_all(folder, files):
    for name, content in files.items():
        write(folder / name, content)


def assert_holds_the_images(data, channels, size):
    images, labels = read_all(data, data.test)
    assert np.array_equal(images, PIXELS[30:, :channels, :size, :size]) and np.array_equal(labels, LABELS[30:])
    assert (len(data.classes), len(data.train) + len(data.val)) == (10, 30)


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path / "served"`, and lists the requests."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}/", requests
        httpd.shutdown()


@pytest.fixture
def served_mnist(server, tmp_path, monkeypatch):
    files = idx_files(packed=True)
    write_all(tmp_path / "served", files)
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server[0]])
    monkeypatch.setattr(datasets.MNIST, "resources", [(name, md5(content)) for name, content in files.items()])
    return server[1]


@pytest.mark.parametrize(
    ("source", "place", "packed"),
    [
        ("mnist:copy", "copy", True),
        ("MNIST:copy", "copy/MNIST/raw", False),
        ("mnist", "data/MNIST/raw", False),
        ("Fashion_MNIST", "system/fashion-mnist", True),
    ],
)
def test_a_copy_of_mnist_on_disk_is_used_and_digits_are_not_flipped(source, place, packed):
    write_all(Path(place), idx_files(packed))
    before = sorted(Path().rglob("*"))
    data = load_data(source)
    assert_holds_the_images(data, 1, 28)
    assert data.flip == (data.name == "fashion-mnist") and sorted(Path().rglob("*")) == before


@pytest.mark.skipif(not (DEBIAN / "fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_is_used(monkeypatch):
    monkeypatch.setattr(cache, "SYSTEM_FOLDER", DEBIAN)
    data = load_data("fashion-mnist", search=True)
    assert [len(split) for split in (data.train, data.arch, data.val, data.test)] == [48_000, 6000, 6000, 10_000]


@pytest.mark.parametrize("content", [b"", b"<html>", idx_files(packed=True)["t10k-images-idx3-ubyte.gz"][:-20]])
def test_a_damaged_mnist_file_is_named(tmp_path, content):
    write_all(tmp_path, idx_files(packed=True) | {"t10k-images-idx3-ubyte.gz": content})
    assert "t10k-images-idx3-ubyte.gz is damaged" in refusal(f"mnist:{tmp_path}")


@pytest.mark.parametrize("dataset", [datasets.CIFAR10, datasets.CIFAR100])
@pytest.mark.parametrize("form", ["torchvision's layout", "bare files", "archive", "download"])
def test_cifar_is_read_in_any_form(tmp_path, monkeypatch, server, dataset, form):
    files, root = cifar_files(dataset, monkeypatch), tmp_path / "copy"
    root.mkdir()
    if form in ("archive", "download"):
        members = [(f"{dataset.base_folder}/{name}", content) for name, content in files.items()]
        archive = make_tar((root if form == "archive" else tmp_path / "served") / dataset.filename, members, "w:gz")
        monkeypatch.setattr(dataset, "tgz_md5", md5(archive.read_bytes()))
        monkeypatch.setattr(dataset, "url", server[0] + dataset.filename)
    else:
        write_all(root if form == "bare files" else root / dataset.base_folder, files)
    data = load_data(f"{dataset.__name__}:{root}")
    assert_holds_the_images(data, 3, 32)
    assert data.flip and bool(server[1]) == (form == "download")


@pytest.mark.parametrize("name", ["train", "test", "meta"])
def test_a_cifar_pickle_with_another_checksum_is_never_opened(tmp_path, monkeypatch, name):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    write_all(tmp_path, cifar_files(datasets.CIFAR10, monkeypatch) | {name: pickle.dumps(MakesFolder())})
    assert "published checksums" in refusal(f"cifar10:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_svhn_is_downloaded_and_its_tens_are_zeros(tmp_path, monkeypatch, server):
    savemat = pytest.importorskip("scipy.io").savemat
    table = {}
    for split, part in (("train", slice(30)), ("test", slice(30, 40))):
        path = write(tmp_path / "served" / f"{split}_32x32.mat", b"")
        savemat(path, {"X": PIXELS[part].transpose(2, 3, 1, 0), "y": np.where(LABELS, LABELS, 10)[part, None]})
        table[split] = [server[0] + path.name, path.name, md5(path.read_bytes())]
    monkeypatch.setattr(datasets.SVHN, "split_list", table)
    data = load_data("svhn")
    assert_holds_the_images(data, 3, 32)
    assert not data.flip


def test_svhn_without_scipy_says_what_to_install(monkeypatch):
    monkeypatch.setattr(named, "find_spec", lambda name: None)
    assert "pip install scipy" in refusal("svhn")


def test_ranks_with_a_cold_cache_download_once(served_mnist, tmp_path):
    load_data(f"mnist:{tmp_path}")
    alone = sorted(served_mnist)
    served_mnist.clear()
    ranks = [multiprocessing.get_context("fork").Process(target=load_data, args=("mnist",)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert_holds_the_images(load_data("mnist"), 1, 28)
    assert sorted(served_mnist) == alone and len(set(alone)) == 4


def test_a_failed_download_says_what_to_do_and_leaves_nothing_in_the_way(served_mnist, tmp_path):
    path = tmp_path / "served" / "t10k-labels-idx1-ubyte.gz"
    content = path.read_bytes()
    path.write_bytes(content[:-5])
    assert "--data mnist:FOLDER" in refusal("mnist")
    path.write_bytes(content)
    assert_holds_the_images(load_data("mnist"), 1, 28)


def test_a_silent_server_does_not_hang_the_job(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{silent.getsockname()[1]}/"])
        monkeypatch.setattr(cache, "TIMEOUT_S", 0.1)
        assert "timed out" in refusal("mnist")


def test_a_mistyped_folder_starts_no_download():
    assert "nowhere is not a folder" in refusal("cifar10:nowhere")
