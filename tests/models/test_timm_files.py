"""What timm's users bring: its folders in every layout, its trainer's checkpoints, and its order of classes."""

import argparse
import json
from types import SimpleNamespace

import pytest
import timm
import torch
from timm.data import ImageNetInfo
from timm.data.readers.reader_image_folder import find_images_and_targets
from timm.models._hub import save_for_hf
from torch import nn

import router
import zoo
from tests.models.helpers import edit, predict, same_weights, stir, tiny
from zoo.cli import main
from zoo.inference.classes import match

SMALL = {"channels": (4,) * 4, "stem_width": 4}


@pytest.fixture
def folder(tmp_path):
    model = stir(timm.create_model("resnet10t", num_classes=3, **SMALL))
    save_for_hf(model, tmp_path / "net", {"label_names": ["a", "b", "c"]}, SMALL, safe_serialization=False)
    return tmp_path / "net"


def opens_as_in_timm(folder, name=None):
    ours, theirs = zoo.create_model(name or folder), timm.create_model(f"local-dir:{folder}", pretrained=True)
    assert same_weights(ours, theirs)
    assert timm.data.resolve_data_config(model=ours)["input_size"] == tuple(theirs.pretrained_cfg["input_size"])
    return ours


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pth", "best.pth.tar"])
def test_weights_open_under_any_name_that_timm_looks_for(folder, name):
    (folder / "pytorch_model.bin").rename(folder / name)
    for spelling in (folder, folder / "config.json", f"local-dir:{folder}"):
        assert opens_as_in_timm(folder, spelling).pretrained_cfg["label_names"] == ["a", "b", "c"]


def test_pytorch_model_bin_downloads_only_where_there_is_no_safetensors_file(folder, server, monkeypatch):
    url = server.publish("/net", folder)
    server.publish("/lab/net/resolve/main", folder)
    for offline in ("", "1"):
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        for name in (url, "hf-hub:lab/net"):
            opens_as_in_timm(folder, name)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    server.files["/net/model.safetensors"] = b"<html>Sign in</html>"
    with pytest.raises(zoo.InputError, match="HTML"):
        zoo.create_model(url)


def test_the_older_flat_config_opens(tmp_path):
    save_for_hf(stir(timm.create_model("test_resnet", num_classes=2)), tmp_path)
    flat = {"architecture": "test_resnet", "num_classes": 2, "input_size": [3, 40, 40], "labels": ["x", "y"]}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert opens_as_in_timm(tmp_path).pretrained_cfg["label_names"] == ["x", "y"]


@pytest.mark.parametrize(
    ("field", "value", "names"),
    [("num_classes", ..., "abc"), ("pretrained_cfg.mean", ..., "abc"), ("label_names", {"0": "a", "2": "c"}, "a1c")],
)
def test_what_timm_fills_in_may_be_left_out(folder, field, value, names):
    edit(folder / "config.json", "pretrained_cfg.num_classes", 3)  # Older timm writes the original's count there.
    edit(folder / "config.json", field, value)
    assert opens_as_in_timm(folder).pretrained_cfg["label_names"] == list(names)


@pytest.mark.parametrize("averaged", [False, True])
def test_the_checkpoint_of_timms_trainer_gives_the_weights_that_timm_takes(tmp_path, averaged):
    model = stir(timm.create_model("resnet10t", **SMALL))
    average = timm.utils.ModelEmaV3(stir(timm.create_model("resnet10t", **SMALL))) if averaged else None
    optimizer, flags = torch.optim.SGD(model.parameters(), 0.1), argparse.Namespace(model="resnet10t")
    timm.utils.CheckpointSaver(model, optimizer, flags, average, checkpoint_dir=tmp_path).save_checkpoint(0, 1.0)
    ours = zoo.create_model("timm/resnet10t", weights=tmp_path / "model_best.pth.tar", **SMALL)
    assert same_weights(ours, average.module if averaged else model)
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


@pytest.mark.parametrize(
    "names",
    [[f"c{i}" for i in range(12)], ["Abyssinian", "bulldog", "Cat"], [str(i) for i in range(12)], ["1", "2", "10"]],
)
def test_classes_with_no_names_are_numbered_as_timm_numbers_them(names, tmp_path):
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").touch()
    theirs = find_images_and_targets(str(tmp_path))[1]
    model, every = SimpleNamespace(num_classes=len(names), pretrained_cfg={}), sorted(names)
    assert match(every[1:], every, model, print) == [theirs[name] for name in every[1:]]


def test_a_data_sets_own_order_is_kept_and_two_possible_orders_are_both_named():
    model, said = SimpleNamespace(num_classes=3, pretrained_cfg={}), []
    assert match(["top", "Bag"], ["top", "dress", "Bag"], model, said.append) == [0, 2]
    assert match(["B"], ["B", "a", "c"], model, said.append) == [1]
    assert "torchvision" not in said[0] and "a, B, c. torchvision's would be B, a, c" in said[1]


def test_a_downloaded_folder_keeps_imagenets_names_and_still_scores_folders_named_by_synset(tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))
    assert main(["download", "timm/test_resnet", "--output", str(tmp_path)]) == 0
    model = zoo.create_model(tmp_path)
    assert model.pretrained_cfg["label_names"][1].startswith("goldfish")
    synsets = ImageNetInfo().label_names()[5:7]
    assert match(synsets, synsets, model, print) == [5, 6]


def _replace(name, module):
    return lambda model: setattr(model, name, module)


@pytest.mark.parametrize(
    ("name", "change", "options"),
    [
        ("timm/test_resnet", _replace("fc", nn.Sequential(nn.Dropout(), nn.Linear(96, 3))), {}),
        ("timm/test_resnet", _replace("fc", nn.Linear(96, 3, bias=False)), {}),
        ("sd_resnet20", _replace("head", nn.BatchNorm2d(64)), {}),
        ("timm/vit_tiny_patch16_224", lambda model: None, {"input_size": 48}),
    ],
)
def test_save_model_refuses_what_create_model_would_and_keeps_the_old_folder(name, change, options, saved):
    change(model := zoo.create_model(name))
    with pytest.raises(zoo.InputError, match="was not written, because create_model could not open it"):
        zoo.save_model(model, saved[1], **options)
    assert same_weights(zoo.create_model(saved[1]), saved[0]) and len(list(saved[1].iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"device": "cpu", "pretrained_cfg_overlay": {"crop_pct": 1.0}}, lambda model: None),
        ({}, lambda model: model.reset_classifier(5, "catavgmax")),
        ({}, _replace("fc", nn.Identity())),
        ({}, lambda model: setattr(model, "layer1", torch.compile(model.layer1, backend="eager"))),
    ],
    ids=["loading options", "another pooling", "no classifier", "a compiled part"],
)
def test_a_changed_model_that_a_config_can_describe_comes_back(options, change, tmp_path):
    change(model := zoo.create_model("timm/resnet10t", **SMALL, **options))
    back, x = zoo.create_model(zoo.save_model(stir(model), tmp_path)), torch.randn(2, 3, 32, 32)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(predict(back, x), predict(model, x))


def test_saving_moves_neither_the_generator_nor_the_keys_by_which_ranks_share_a_seed(tmp_path):
    models = [tiny(), zoo.create_model("sd_resnet20")]
    key = models[1].router._engine.mailbox._key
    state = torch.get_rng_state()
    for model in models:
        zoo.save_model(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    name, _, uses = key.rpartition("/")
    assert router.handshake.next_key(name) == f"{name}/{int(uses) + 1}"
