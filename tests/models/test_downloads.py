"""URLs and `hf-hub:` names, against a local server."""

import hashlib
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import timm
import torch

import zoo
from tests.models.helpers import cached_files, older, predict, same_weights, stir, tiny
from tests.models.server import PAGE
from zoo.util import download

REPO = "/lab/net/resolve/main"
WEIGHTS = f"{REPO}/model.safetensors"


@pytest.fixture(params=["url", "hub"])
def name(request, server, saved):
    url = server.publish(REPO, saved[1])
    return "hf-hub:lab/net" if request.param == "hub" else url


@pytest.fixture
def url(server, saved):
    return server.publish(REPO, saved[1])


def _only_the_config_is_cached(cache, server):
    return {file.read_bytes() for file in cached_files(cache)} == {server.files[f"{REPO}/config.json"]}


def test_an_uploaded_folder_opens_is_fetched_once_and_then_works_offline(name, server, saved, monkeypatch):
    assert same_weights(zoo.create_model(name), saved[0])
    assert zoo.create_model(name).pretrained_cfg["label_names"] == ["a", "b", "c"]
    assert [server.gets[path] for path in server.files] == [1, 1]
    server.files.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert same_weights(zoo.create_model(name), saved[0])


def test_offline_with_a_cold_cache_says_what_to_do_and_asks_nothing(name, server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(zoo.InputError, match=r"HF_HUB_OFFLINE.*zoo download"):
        zoo.create_model(name)
    assert not server.gets


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: None, "HTTP 404|no such file"),
        (lambda _: PAGE, "HTML page"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "its hash is sha256:"),
    ],
    ids=["404", "html", "wrong hash"],
)
def test_a_wrong_answer_is_an_error_and_stays_out_of_the_cache(name, server, cache, saved, damage, message):
    good = server.files.pop(WEIGHTS)
    if (bad := damage(good)) is not None:
        server.files[WEIGHTS] = bad
    with pytest.raises(zoo.InputError, match=rf"model\.safetensors.*({message})"):
        zoo.create_model(name)
    assert _only_the_config_is_cached(cache, server)
    server.files[WEIGHTS] = good
    assert same_weights(zoo.create_model(name), saved[0])


def test_a_transfer_that_keeps_failing_is_reported_and_leaves_nothing(url, server, cache, saved, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda _: None, time=time.time))
    for faults, words in ((["cut"] * 9, "cannot download"), (["busy"], "HTTP 503")):
        server.faults[WEIGHTS] = faults
        with pytest.raises(zoo.InputError, match=words):
            zoo.create_model(url)
        assert _only_the_config_is_cached(cache, server)
    assert same_weights(zoo.create_model(url), saved[0])


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_transfer_is_retried(name, server, saved, monkeypatch, fault):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    server.faults[WEIGHTS] = [fault]
    if fault == "cut" and older("huggingface_hub", "2"):  # These clients may leave the second try to the user.
        with suppress(download.DownloadError):
            zoo.create_model(name)
    assert same_weights(zoo.create_model(name), saved[0]) and server.gets[WEIGHTS] >= 2


def test_a_cut_off_file_with_no_length_and_no_hash_is_not_cached(url, server, cache, saved):
    server.faults[WEIGHTS] = ["cut with no length"]
    with pytest.raises(zoo.InputError, match=r"cannot download.*cannot read weights"):
        zoo.create_model(saved[1], weights=server.url + WEIGHTS)
    assert cached_files(cache) == []


def test_a_page_in_place_of_a_config_is_not_cached(name, server, cache):
    server.files[f"{REPO}/config.json"] = PAGE
    with pytest.raises(zoo.InputError, match="HTML page"):
        zoo.create_model(name)
    assert cached_files(cache) == []


def test_urls_that_end_in_the_same_name_do_not_share_a_file(server, saved, tmp_path):
    models = {side: tiny() for side in ("left", "right")}
    urls = {side: server.publish(f"/{side}", zoo.save_model(model, tmp_path / side)) for side, model in models.items()}
    for side in [*models, *models]:
        assert same_weights(zoo.create_model(urls[side] + "config.json"), models[side])
        assert same_weights(zoo.create_model(saved[1], weights=urls[side] + "model.safetensors"), models[side])


def test_a_cached_file_that_was_damaged_is_fetched_again(url, server, cache, saved):
    zoo.create_model(url)
    next(cache.rglob("*.safetensors")).write_bytes(b"rot")
    assert same_weights(zoo.create_model(url), saved[0]) and server.gets[WEIGHTS] == 2


def test_a_slow_download_shows_progress_and_appears_only_when_whole(url, server, cache, capsys, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # The bar then shows without a terminal.
    server.faults[WEIGHTS], seen = ["slow"], []
    path = download.fetch(server.url + WEIGHTS, check=lambda _: seen.extend(cache.rglob("*.safetensors")))
    assert seen == [] and path.read_bytes() == server.files[WEIGHTS]
    assert "model.safetensors: 100%" in capsys.readouterr().err


def test_a_file_over_the_limit_is_refused(url, server):
    with pytest.raises(zoo.InputError, match="larger than the limit"):
        download.fetch(server.url + WEIGHTS, max_bytes=100)


def test_cache_dir_takes_the_downloads(name, cache, tmp_path, server):
    zoo.create_model(name, cache_dir=tmp_path / "other")
    digests = {hashlib.sha256(file.read_bytes()).digest() for file in cached_files(tmp_path / "other")}
    assert digests == {hashlib.sha256(data).digest() for data in server.files.values()} and not cached_files(cache)


@pytest.mark.parametrize("source", ["hf-hub:lab/net", "local-dir:{}"])
@pytest.mark.parametrize("model_name", ["sd_resnet20", "timm/test_resnet"])
def test_timm_opens_an_uploaded_folder(server, tmp_path, model_name, source):
    if source.startswith("local") and older("torch", "2.14"):
        pytest.skip("timm gives a local safetensors file to torch.load, which may not read one")
    model, x = stir(zoo.create_model(model_name, num_classes=3, drop_rate=0.3)), torch.randn(1, 3, 32, 32)
    server.publish(REPO, zoo.save_model(model, tmp_path / "out"))
    theirs = timm.create_model(source.format(tmp_path / "out"), pretrained=True)
    assert torch.equal(predict(theirs, x), predict(model, x))
