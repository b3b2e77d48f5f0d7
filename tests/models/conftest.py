import socket
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants

import zoo
from tests.models.helpers import tiny
from tests.models.server import Server, use_hub


@pytest.fixture(autouse=True)
def seeded():
    """One thread is the fastest for models this small."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Cold caches."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache" / "hf"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def server(cache, monkeypatch):
    """A web server, which is also the Hugging Face hub for this test."""
    with Server() as running:
        use_hub(running.url, monkeypatch.setattr)
        yield running


@pytest.fixture
def saved(tmp_path):
    """A tiny network and its folder."""
    model = tiny()
    return model, zoo.save_model(model, tmp_path / "saved", classes=["a", "b", "c"], input_size=16)


@pytest.fixture(scope="session")
def real_hub():
    """Skips only where there is no network. A download that fails with one is a failure."""
    if constants.HF_HUB_OFFLINE:
        pytest.skip("HF_HUB_OFFLINE is set")
    try:
        socket.getaddrinfo(urlsplit(constants.ENDPOINT).hostname, 443)
    except OSError:
        pytest.skip("the Hugging Face hub's name does not resolve")
