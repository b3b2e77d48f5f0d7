"""The published networks of Once-for-All and MCUNet by name, with a local server in place of their hosts."""

import hashlib
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

import zoo
from tests.models.helpers import cached_files, predict, same_weights, stir
from tests.models.test_other_configs import THEIR_FILES, network, reference
from tests.supernets import ofa_reference
from zoo import registry
from zoo.cli import main
from zoo.models import published_mcunet
from zoo.models.layers import layers_of
from zoo.models.published import AUTHORS_FILES
from zoo.pretrained.catalog import PUBLISHED
from zoo.pretrained.remote import WebFile

BLOBS = Path(__file__).parents[3] / "shared" / "once-for-all" / "blobs.txt"
NAME = "ofa_pixel1_20ms"


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def checkpoint(state):
    torch.save({"state_dict": state}, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def serve(server, monkeypatch):
    """Serves a name's files. With `pinned`, the real files' hashes still apply to these stand-ins."""

    def serve(name, pinned=(), **files):
        for role, data in files.items():
            server.files[f"/{role}"], real = data, getattr(published[name], role).expected_hash
            file = WebFile(f"{server.url}/{role}", real if role in pinned else real and f"git-sha1:{git_hash(data)}")
            monkeypatch.setitem(PUBLISHED, name, replace(PUBLISHED[name], **{role: file}))

    published = dict(PUBLISHED)
    return serve


@pytest.fixture
def stand_in():
    """A specialised network's files, an input, and the reference's logits."""
    config, state, x = network("MobileNetV3"), {}, torch.randn(2, 3, 16, 16)
    logits = reference(config, state, x)
    state |= {key: torch.cat([value] * 250) for key, value in state.items() if key.startswith("classifier")}
    config["classifier"]["out_features"] = 1000
    return {"config": json.dumps(config).encode(), "file": checkpoint(state)}, x, logits.repeat(1, 250)


def test_a_specialised_network_downloads_once_and_then_opens_offline(serve, server, stand_in, monkeypatch, tmp_path):
    files, x, expected = stand_in
    serve(NAME, **files)
    fresh = zoo.create_model(NAME, num_classes=5)
    assert fresh(x).shape == (2, 5) and dict(server.gets) == {"/config": 1}
    assert main(["download", NAME, "--output", str(tmp_path / "carried")]) == 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    named, carried = timm.create_model(NAME, pretrained=True), zoo.create_model(tmp_path / "carried")
    for model in (named, carried):
        torch.testing.assert_close(predict(model, x), expected, rtol=1e-4, atol=1e-4)
        assert model.pretrained_cfg["input_size"] == (3, 152, 152) and "71.4%" in model.pretrained_cfg["description"]
    assert carried.pretrained_cfg["label_names"][0].startswith("tench")
    assert dict(server.gets) == {"/config": 1, "/file": 1}


@pytest.mark.parametrize(("role", "start", "kept"), [("config", "ad259944", 0), ("file", "f5dcf6cf", 1)])
def test_a_file_with_another_hash_is_refused_and_not_cached(serve, cache, stand_in, role, start, kept):
    serve(NAME, pinned=[role], **stand_in[0])
    with pytest.raises(zoo.InputError, match=f"cannot download .*/{role}: its hash .* should be git-sha1:{start}"):
        zoo.create_model(NAME, pretrained=True)
    assert len(cached_files(cache)) == kept


def test_offline_the_error_says_that_the_architecture_is_a_download(cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(zoo.InputError, match=f"the architecture of {NAME}: .*net.config is not in .*zoo download"):
        zoo.create_model(NAME)


def test_a_supernet_downloads_and_takes_other_classes_channels_and_sizes(serve, monkeypatch, tmp_path):
    name, state = "ofa_mbv3_w10", ofa_reference.weights()
    small = {"args": (ofa_reference.ARCHITECTURE,), "options": {"depths": ofa_reference.DEPTHS}}
    monkeypatch.setitem(registry.REGISTRY, name, replace(registry.REGISTRY[name], **small))
    serve(name, pinned=["file"], file=checkpoint(state))
    with pytest.raises(zoo.InputError, match="should be git-sha1:55d83598"):
        zoo.create_model(name, pretrained=True)
    serve(name, file=checkpoint(state))
    model = zoo.create_model(name, pretrained=True, num_classes=5, in_chans=1, image_size=40)
    assert model.input_size == model.pretrained_cfg["input_size"] == (1, 40, 40)
    assert torch.equal(model.blocks[2].transforms["7to5"], state["blocks.2.conv.depth_conv.conv.7to5_matrix"].float())
    assert model(torch.randn(2, 1, 40, 40)).logits.shape == (2, 5)
    saved = zoo.create_model(zoo.save_model(model.export(), tmp_path / "network"))
    assert saved.pretrained_cfg["origin_url"] == "https://github.com/han-cai/files"


def test_mcunets_weights_have_no_hash_but_must_fit(serve, server, cache, tmp_path):
    source = stir(zoo.create_model("mcunet_in1"))
    serve("mcunet_in1", file=b"<html>Moved</html>")
    with pytest.raises(zoo.InputError, match="HTML page"):
        zoo.create_model("mcunet_in1", pretrained=True)
    assert cached_files(cache) == []
    for name in ("mcunet_in1", "mcunet_in0"):
        serve(name, file=(zoo.save_proxylessnas(source, tmp_path / name) / "net.pth").read_bytes())
    model = zoo.create_model("mcunet_in1", pretrained=True)
    facts = {"input_size": (3, 96, 96), "mean": (0.5,) * 3, "std": (0.5,) * 3, "top1": 51.5}
    assert same_weights(model, source) and model.bn_eps == 1e-5 and model.pretrained_cfg.items() >= facts.items()
    with pytest.raises(zoo.InputError, match="do not fit the model"):
        zoo.create_model("mcunet_in0", pretrained=True)


def test_a_config_that_gives_only_a_name_gets_that_names_options(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "mcunet_in1", "num_classes": 2, "pretrained_cfg": {}}')
    assert zoo.create_model(tmp_path, scratch=True).stem.bn.eps == 1e-5


def test_mcunets_networks_have_the_macs_that_their_authors_state():
    stated = {"in0": 6.4, "in1": 12.8, "in2": 67.3, "in3": 81.8, "in4": 125.9, "mbv2_w035": 23.5, "proxyless_w03": 38.3}
    assert [f"mcunet_{name}" for name in stated] == zoo.list_models("mcunet", pretrained=True)
    for name, millions in stated.items():
        with torch.device("meta"):
            model = zoo.create_model(f"mcunet_{name}")
        layers = layers_of(model.architecture, model.pretrained_cfg["input_size"][-1], 3, 1000)
        assert sum(layer.macs for layer in layers) / 1e6 == pytest.approx(millions, abs=0.06), name


@pytest.mark.skipif(not THEIR_FILES.exists(), reason="other projects' configs are not in this repository")
def test_mcunets_names_build_what_their_configs_do():
    for name, net in published_mcunet.NETWORKS.items():
        with torch.device("meta"):
            ours, theirs = map(zoo.create_model, (name, THEIR_FILES / "mcunet" / f"{net.file}.json"))
        assert str(ours) == str(theirs), name
        assert all(ours.pretrained_cfg[key] == theirs.pretrained_cfg[key] for key in ("input_size", "mean", "std"))


@pytest.mark.skipif(not BLOBS.exists(), reason="the list of the authors' files is not in this repository")
def test_every_file_of_once_for_all_has_a_name_its_recorded_hash_and_its_image_size():
    blobs = {f"{AUTHORS_FILES}/{path}": digest for digest, path in map(str.split, BLOBS.read_text().splitlines())}
    for published in (PUBLISHED[name] for name in zoo.list_models("ofa_*")):
        for file in filter(None, (published.file, published.config)):
            assert file.expected_hash == f"git-sha1:{blobs.pop(file.url)}"
        if published.config:  # The run.config beside it holds only the size, so its hash tells it.
            text = json.dumps({"image_size": published.image_size}, indent=4).encode()
            assert blobs.pop(published.file.url.replace("/init", "/run.config")) in map(git_hash, (text, text + b"\n"))
    assert blobs == {}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("LG-G8_lat@8ms_top1@71.1_finetune@25", "ofa_lg_g8_8ms"),
        ("flops-595M_top1-80.0_finetune-75", "ofa_flops_595m"),
        ("ofa_mbv3_d234_e346_k357_w1.2", "ofa_mbv3_w12"),
        ("mcunet-in3", "mcunet_in3"),
    ],
)
def test_the_authors_name_for_a_network_leads_to_ours(theirs, ours):
    with pytest.raises(zoo.InputError, match=ours):
        zoo.create_model(theirs)
