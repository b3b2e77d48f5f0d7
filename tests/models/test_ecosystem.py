"""timm's interface, torch.hub, the import itself, and the `list` and `download` commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from timm.data import resolve_data_config

import zoo
from tests.models.helpers import logits, same_weights, stir, tiny
from zoo import registry
from zoo.cli import main

ROOT = Path(__file__).parents[2]
KINDS = {"sd_resnet20": {}, "sd_resnet18": {}, "proxyless": {"space": "small"}, "proxyless_mobile": {}}


def _run(*words):
    return main(list(map(str, words)))


def test_timm_lists_our_models_and_knows_which_have_weights():
    assert set(zoo.list_models()) <= set(timm.list_models())
    assert timm.list_models("sd_resnet*", pretrained=True) == [f"sd_resnet{n}" for n in (18, 34, 50, 101, 152)]


@pytest.mark.parametrize(("name", "options"), KINDS.items())
def test_timms_interface_works(name, options):
    model, x = stir(timm.create_model(name, num_classes=3, **options)).eval(), torch.randn(2, 3, 32, 32)
    pooled = model.forward_head(model.forward_features(x), pre_logits=True)
    assert pooled.shape == (2, model.num_features) and torch.equal(model.get_classifier()(pooled), logits(model(x)))
    model.reset_classifier(0)
    assert torch.equal(logits(model(x)), pooled)
    model.reset_classifier(6)
    assert logits(model.train()(x)).shape == (2, 6)

    backbone = timm.create_model(name, features_only=True, out_indices=(1, 2), **options)
    info = backbone.feature_info
    shapes = [(2, width, 32 // by, 32 // by) for width, by in zip(info.channels(), info.reduction(), strict=True)]
    assert len(shapes) == 2 and [y.shape for y in backbone(x)] == shapes
    assert hasattr(backbone, "router") == hasattr(model, "router")
    assert resolve_data_config(model=backbone) == resolve_data_config(model=model)


def test_timms_data_config_is_each_models_own():
    cifar, mobile = (resolve_data_config(model=timm.create_model(n)) for n in ("sd_resnet20", "proxyless_mobile"))
    assert (cifar["input_size"], cifar["mean"]) == ((3, 32, 32), (0.4914, 0.4822, 0.4465))
    assert (mobile["input_size"], mobile["crop_pct"], mobile["interpolation"]) == ((3, 224, 224), 224 / 256, "bilinear")


def test_through_timm_options_have_timms_meaning(tmp_path):
    source = stir(zoo.create_model("sd_resnet20"))
    overlay = {"file": str(zoo.save_model(source, tmp_path) / "model.safetensors"), "mean": (0.5, 0.5, 0.5)}
    model = timm.create_model("sd_resnet20", True, pretrained_cfg_overlay=overlay, drop_rate=0.1, drop_path_rate=0.25)
    assert (model.dropout.p, model.blocks[-1].skip.survival) == (0.1, 0.75)
    assert same_weights(model, source) and model.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)


def test_torch_hub_loads_from_the_repository():
    model = torch.hub.load(str(ROOT), "sd_resnet20", source="local", num_classes=4, drop_rate=0.2)
    assert model(torch.randn(2, 3, 8, 8)).shape == (2, 4) and len(model.router.route) == 9
    import hubconf

    assert [name for name, value in vars(hubconf).items() if callable(value) and name[0] != "_"] == zoo.list_models()


IMPORT = """
import sys, threading
import timm, torch, torchvision
events, state = [], torch.get_rng_state()
threads = threading.active_count()
watched = ("socket.connect", "socket.getaddrinfo", "socket.bind", "subprocess.Popen", "os.fork", "os.posix_spawn")
sys.addaudithook(lambda event, _: events.append(event) if event in watched else None)
import zoo
assert events == [] and threading.active_count() == threads, events
assert not torch.distributed.is_initialized() and not torch.cuda.is_initialized()
assert torch.equal(state, torch.get_rng_state())
assert all(hasattr(zoo, name) for name in zoo.__all__) and timm.is_model("sd_resnet20")
"""


def test_importing_starts_nothing_and_downloads_nothing(tmp_path):
    env = os.environ | {name: str(tmp_path / name) for name in ("TORCH_HOME", "HF_HOME", "ZOO_DATA")}
    done = subprocess.run(
        [sys.executable, "-c", IMPORT], cwd=ROOT, env=env, capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert list(tmp_path.iterdir()) == []


def test_list_groups_the_names_and_prints_what_is_dynamic_their_sizes_and_their_weights(capsys, cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in zoo.list_models("*_resnet*"):
        if not name.endswith("net20"):  # The larger ones take seconds to build.
            monkeypatch.delitem(registry.REGISTRY, name)
    assert _run("list") == 0
    groups = {}
    for paragraph in capsys.readouterr().out.split("\n\n")[1:-1]:
        heading, *lines = paragraph.splitlines()
        groups[heading] = {line.split()[0]: " ".join(line.split()[1:]) for line in lines}
    assert groups.popitem()[0].startswith("Early exits. Dynamic: the layer at which each image leaves")
    rows = {name: row for group in groups.values() for name, row in group.items()}
    assert list(rows) == zoo.list_models()
    assert [name for name, row in rows.items() if not row.endswith("none")] == zoo.list_models(pretrained=True)
    (heading,) = (heading for heading, group in groups.items() if "ofa_mbv3_w10" in group)
    assert heading.startswith("Once-for-All supernets. Dynamic: each block's kernel size")
    assert rows["ofa_mbv3_w10"].startswith("3x224x224 7.68M 121M-566M - none stated https:")
    assert rows["proxyless_mobile"].startswith("3x224x224 4.08M 320M 74.6% none stated")
    assert rows["ofa_note10_64ms"].startswith("3x260x260 - - 80.2%")
    assert rows["sd_resnet20"] == "3x32x32 0.27M 41M - - none"
    assert re.fullmatch(r"3x32x32 0\.2\dM 2\.\dM-41M - - none", rows["slim_resnet20"])


def test_list_takes_a_pattern(capsys):
    assert _run("list", "mcunet_in?") == 0
    printed = capsys.readouterr().out
    assert printed.count("Dynamic:") == 1 and printed.count("mcunet_in") == 5
    assert _run("list", "sdresnet20") == 2
    assert "did you mean sd_resnet20" in capsys.readouterr().err


def test_download_fills_the_cache_for_offline_use_and_force_refreshes_it(server, saved, monkeypatch, capsys):
    url = server.publish("/net", saved[1])
    assert _run("download", url) == 0
    assert Path(capsys.readouterr().out.strip().rpartition(": ")[2]).is_file()
    newer = tiny()
    server.publish("/net", zoo.save_model(newer, saved[1]))
    assert same_weights(zoo.create_model(url), saved[0])
    assert _run("download", url, "--force") == 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert same_weights(zoo.create_model(url), newer)


def test_download_writes_a_folder_to_carry(real_hub, tmp_path):
    assert _run("download", "sd_resnet18", "--output", tmp_path) == 0
    model = zoo.create_model(tmp_path)
    assert same_weights(model, timm.create_model("resnet18.a1_in1k", pretrained=True))
    assert "71.49%" in model.pretrained_cfg["description"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sd_resnet20"], "no pretrained weights"),
        (["proxyles_gpu"], "did you mean proxyless_gpu"),
        (["sd_resnet18", "sd_resnet50", "--output", "x"], "one NAME"),
        ([ROOT / "tests/models/saved_v1"], "on this machine already"),
    ],
)
def test_download_refuses_what_it_cannot_fetch(words, message, capsys):
    assert _run("download", *words) == 2
    assert message in capsys.readouterr().err
