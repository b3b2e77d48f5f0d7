"""The published ProxylessNAS networks, and the authors' file formats."""

import hashlib
import io
import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

import zoo
from tests.models.helpers import cached_files, edit, macs, predict, same_weights, stir, tiny
from zoo.models.network import Network
from zoo.models.published import WEIGHTS
from zoo.pretrained.catalog import PUBLISHED
from zoo.pretrained.remote import WebFile

AUTHORS = Path(__file__).parents[3] / "shared" / "proxylessnas"
DOCS = Path(__file__).parents[2] / "docs" / "pretrained.md"
needs_authors_files = pytest.mark.skipif(
    not AUTHORS.is_dir(), reason="the authors' files have no licence, so they are kept outside, in ../shared"
)


def _old_checkpoint(state):
    """As the authors saved theirs: PyTorch's format from before zip files, with tensors on a GPU."""
    torch.save({"state_dict": state}, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    data = buffer.getvalue().replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
    assert b"cuda:0" in data
    return data


@needs_authors_files
@pytest.mark.parametrize("name", ["proxyless_mobile", "proxyless_mobile_14", "proxyless_cpu", "proxyless_gpu"])
def test_network_is_the_authors_and_moves_both_ways(name, tmp_path):
    expected, fill = json.loads((AUTHORS / f"{name}.expected.json").read_text()), runpy.run_path(AUTHORS / "fill.py")
    state, x, file = fill["weights"](expected["shapes"]), fill["images"](), tmp_path / "theirs.pth"
    file.write_bytes(_old_checkpoint(state))
    model = zoo.create_model(name, weights=file)
    assert sum(p.numel() for p in model.parameters()) == expected["parameters"]
    assert macs(model.eval(), x[:1]) == expected["macs"]
    torch.testing.assert_close(predict(model, x)[:, :16], torch.tensor(expected["logits"]), rtol=0, atol=1e-5)

    from_config = zoo.create_model(AUTHORS / f"{name}.config", weights=file)
    assert from_config.options() == model.options() and same_weights(from_config, model)

    folder = zoo.save_proxylessnas(model, tmp_path / "ours")
    assert json.loads((folder / "net.config").read_text()) == json.loads((AUTHORS / f"{name}.config").read_text())
    torch.testing.assert_close(torch.load(folder / "net.pth")["state_dict"], state, rtol=0, atol=0)


@needs_authors_files
def test_pinned_commit_hashes_and_accuracies_are_the_recorded_ones():
    facts = (AUTHORS / "README.md").read_text()
    for name in ("proxyless_mobile", "proxyless_mobile_14", "proxyless_cpu", "proxyless_gpu"):
        file, top1 = PUBLISHED[name].file, PUBLISHED[name].top1
        assert f"| `{name}.pth` | `{file.expected_hash.removeprefix('git-sha1:')}` | {top1} |" in facts
        commit = facts.partition("commit `")[2][:40]
        assert file.url == f"https://raw.githubusercontent.com/han-cai/files/{commit}/proxylessnas/{name}.pth"


@pytest.mark.parametrize("name", WEIGHTS)
def test_published_weights_state_their_input_source_licence_and_accuracy(name):
    cfg = timm.get_pretrained_cfg(name)
    assert (cfg.input_size, cfg.mean, cfg.std) == ((3, 224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    row = next(line for line in DOCS.read_text().splitlines() if line.startswith(f"| `{name}` |"))
    assert cfg.description.endswith(f": {float(row.split('|')[2].strip(' %'))}%")
    if name.startswith("sd_"):
        theirs = timm.get_pretrained_cfg(f"{name[3:]}.a1_in1k")
        assert (cfg.hf_hub_id, cfg.license, cfg.crop_pct) == (theirs.hf_hub_id, theirs.license, theirs.crop_pct)
    else:
        assert cfg.url.endswith(f"/proxylessnas/{name}.pth") and cfg.license == "none stated"


def test_pretrained_downloads_the_authors_file_and_checks_its_git_hash(server, cache, tmp_path, monkeypatch):
    source, published = stir(zoo.create_model("proxyless_mobile")), PUBLISHED["proxyless_mobile"]
    data = _old_checkpoint(torch.load(zoo.save_proxylessnas(source, tmp_path / "out") / "net.pth")["state_dict"])
    server.files["/mobile.pth"], url = data, f"{server.url}/mobile.pth"

    monkeypatch.setitem(PUBLISHED, "proxyless_mobile", replace(published, file=replace(published.file, url=url)))
    with pytest.raises(zoo.InputError, match="should be git-sha1:1d3c5de6"):
        zoo.create_model("proxyless_mobile", pretrained=True)
    assert cached_files(cache) == []

    blob = hashlib.sha1(f"blob {len(data)}".encode() + bytes(1) + data).hexdigest()
    monkeypatch.setitem(PUBLISHED, "proxyless_mobile", replace(published, file=WebFile(url, f"git-sha1:{blob}")))
    model = timm.create_model("proxyless_mobile", pretrained=True)
    assert same_weights(model, source) and model.pretrained_cfg["top1"] == 74.6
    grey = zoo.create_model("proxyless_mobile", pretrained=True, num_classes=10, in_chans=1)
    assert torch.equal(grey.stem.conv.weight, source.stem.conv.weight.sum(1, keepdim=True))
    assert grey.classifier.out_features == 10 and server.gets["/mobile.pth"] == 2


def test_every_kind_of_block_survives_the_authors_format(tmp_path):
    model = stir(Network("stem4s1k5 k3e1c4n zero k3e2c4m6 k5e2.5c8s2 head8", 3, 1, dropout=0.2, bn_eps=1e-4))
    back, x = zoo.create_model(zoo.save_proxylessnas(model, tmp_path)), torch.randn(1, 1, 8, 8)
    assert back.options() == model.options() and torch.equal(predict(back, x), predict(model, x))


def test_a_searched_network_can_go_to_the_authors_format_but_a_supernet_cannot(tmp_path):
    supernet, x = stir(zoo.create_model("proxyless", space="small")), torch.randn(1, 3, 16, 16)
    back = zoo.create_model(zoo.save_proxylessnas(supernet.export(), tmp_path))
    torch.testing.assert_close(predict(back, x), predict(supernet, x))
    with pytest.raises(zoo.InputError, match="export a supernet first"):
        zoo.save_proxylessnas(supernet, tmp_path)


def test_the_authors_format_keeps_the_image_size_and_normalisation_and_a_runs_own_keys(tmp_path):
    model, facts = tiny(), {"input_size": (3, 40, 40), "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.6, 0.7)}
    model.pretrained_cfg |= facts
    (tmp_path / "run.config").write_text('{"n_epochs": 7}')
    assert zoo.create_model(zoo.save_proxylessnas(model, tmp_path)).pretrained_cfg.items() >= facts.items()
    assert json.loads((tmp_path / "run.config").read_text())["n_epochs"] == 7


def test_what_the_authors_search_adds_is_read(tmp_path):
    model = tiny()
    folder = zoo.save_proxylessnas(model, tmp_path)
    edit(folder / "net.config", "blocks.1.mobile_inverted_conv.mid_channels", None)
    state = torch.load(folder / "net.pth")["state_dict"] | {"first_conv.bn.num_batches_tracked": torch.tensor(0)}
    (folder / "net.pth").unlink()
    torch.save({"state_dict": state, "dataset": "imagenet"}, folder / "init")
    assert same_weights(zoo.create_model(folder), model)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("blocks", [{}] * 1_000_000, "blocks must have at most 500"),
        ("blocks.1.mobile_inverted_conv.kernel_size", 4, r"blocks\[1\].mobile_inverted_conv.kernel_size must be odd"),
        ("blocks.1.mobile_inverted_conv.out_channels", 10**9, "out_channels must be"),
        ("blocks.1.mobile_inverted_conv.in_channels", 5, "in_channels must be 4"),
        ("blocks.1.mobile_inverted_conv.stride", ..., "stride is missing"),
        ("blocks.1.shortcut", {"name": "IdentityLayer"}, "shortcut must be null"),
        ("first_conv.act_func", "mish", "first_conv.act_func"),
        ("classifier.out_features", "ten", "classifier.out_features"),
        ("bn.eps", -1, "bn.eps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_of_an_authors_config_is_named(tmp_path, field, value, message):
    path = zoo.save_proxylessnas(tiny(), tmp_path) / "net.config"
    edit(path, field, value)
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(path)
