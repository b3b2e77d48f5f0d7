import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

import zoo
from tests.models.helpers import predict, same_weights, stir, tiny

VERSION_1 = Path(__file__).parent / "saved_v1"


def _contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_folder_of_version_1_still_opens():
    model = zoo.create_model(VERSION_1)
    output = predict(model, torch.linspace(-20, 20, 768).reshape(1, 3, 16, 16))
    assert output[0].tolist() == pytest.approx([-0.1589, -0.1251, 0.0464], abs=1e-4)
    cfg = model.pretrained_cfg
    assert (cfg["label_names"], cfg["input_size"], cfg["mean"]) == (["cat", "dog", "é"], (3, 16, 16), (0.5, 0.4, 0.3))


def test_equal_weights_give_equal_bytes_whatever_the_layout_wrapper_or_stream(tmp_path):
    model = zoo.create_model("sd_resnet20", seed=1)
    first = _contents(zoo.save_model(model, tmp_path / "a"))
    twin = zoo.create_model(tmp_path / "a", seed=2).to(memory_format=torch.channels_last)
    assert _contents(zoo.save_model(torch.optim.swa_utils.AveragedModel(twin), tmp_path / "b")) == first
    assert sorted(first) == ["config.json", "model.safetensors"]


def test_saving_again_replaces_the_model_and_leaves_other_files(saved):
    _, folder = saved
    (folder / "README.md").write_text("mine")
    other = tiny(num_classes=5)
    assert same_weights(zoo.create_model(zoo.save_model(other, folder)), other)
    assert sorted(_contents(folder)) == ["README.md", "config.json", "model.safetensors"]


def test_a_failed_save_leaves_the_old_model(saved, monkeypatch):
    def full_disk(_tensors, path, **_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    _, folder = saved
    before = _contents(folder)
    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(zoo.InputError, match="No space left"):
        zoo.save_model(tiny(), folder)
    assert _contents(folder) == before


def test_other_classes_and_channels_adapt_a_saved_model(tmp_path):
    grey = tiny(in_chans=1)
    zoo.save_model(grey, tmp_path, classes=["a", "b", "c"], mean=0.3, std=0.2)
    colour, x = zoo.create_model(tmp_path, num_classes=7, in_chans=3).eval(), torch.randn(2, 1, 8, 8)
    torch.testing.assert_close(colour.forward_features(x.expand(2, 3, 8, 8)), grey.eval().forward_features(x))
    cfg = colour.pretrained_cfg
    assert (colour.classifier.out_features, cfg["mean"], "label_names" in cfg) == (7, (0.3,) * 3, False)
    assert same_weights(zoo.create_model(tmp_path, num_classes=3, in_chans=1), grey)


def test_scratch_builds_the_architecture_without_reading_its_weights(saved):
    model, folder = saved
    with_weights = zoo.create_model(folder / "config.json")
    (folder / "model.safetensors").unlink()
    fresh = zoo.create_model(folder, scratch=True)
    assert fresh.options() == model.options() and same_weights(with_weights, model) and not same_weights(fresh, model)
    with pytest.raises(zoo.InputError, match=r"model\.safetensors"):
        zoo.create_model(folder)
    with pytest.warns(UserWarning, match="the weights are fresh"):
        assert zoo.create_model(folder / "config.json").options() == model.options()


@pytest.mark.parametrize("name", ["sd_resnet20", "timm/test_resnet"])
def test_options_and_a_reset_head_are_saved(name, tmp_path):
    model, x = stir(zoo.create_model(name, drop_rate=0.9, dropout=0.1, seed=1)), torch.randn(2, 3, 32, 32)
    model.reset_classifier(4, "max")
    back = zoo.create_model(zoo.save_model(model, tmp_path), seed=1)
    assert back.router.sample() == model.router.sample() and torch.equal(predict(back, x), predict(model, x))
    values = json.loads((tmp_path / "config.json").read_text())
    assert (values["stochastic_depth"], values["model_args"]) == (0.9, {"drop_rate": 0.1})


def test_a_supernet_keeps_its_space_budget_and_logits(tmp_path):
    space = zoo.Space(widths=(4, 8), depths=(1, 2), strides=(1, 2), stem=4, first=4, head=8, image_size=16)
    model, x = zoo.create_model("proxyless", num_classes=3, space=space, target_ms=0.1), torch.randn(1, 3, 16, 16)
    for choice in model.gates().values():
        choice.logits.data.normal_()
    back = zoo.create_model(zoo.save_model(model, tmp_path))
    assert (back.options(), back.budget) == (model.options(), model.budget)
    torch.testing.assert_close(back.eval()(x), model.eval()(x), rtol=0, atol=0)


def test_a_saved_transformer_opens_at_another_size_as_in_timm(tmp_path):
    zoo.save_model(stir(zoo.create_model("timm/test_vit", image_size=32)), tmp_path)
    ours, x = zoo.create_model(tmp_path, image_size=64), torch.randn(1, 3, 64, 64)
    weights = {"file": tmp_path / "model.safetensors", "custom_load": False}
    theirs = timm.create_model("test_vit", pretrained=True, pretrained_cfg_overlay=weights, img_size=64)
    assert ours.pretrained_cfg["input_size"] == (3, 64, 64) and torch.equal(predict(ours, x), predict(theirs, x))


def test_a_fine_tuned_model_keeps_the_licence_but_not_the_accuracy(real_hub, tmp_path):
    cfg = zoo.create_model(zoo.save_model(zoo.create_model("sd_resnet18", True, 3), tmp_path)).pretrained_cfg
    assert cfg["license"] == "apache-2.0" and not {"top1", "description", "hf_hub_id", "url"} & set(cfg)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a"]}, "classes has 1 names"),
        ({"input_size": (1, 8, 8)}, "input_size"),
        ({"mean": [0.1, 0.2]}, "mean must have 3"),
        ({"std": 0}, "std"),
    ],
)
def test_facts_that_do_not_fit_the_model_are_refused_before_writing(tmp_path, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.save_model(tiny(), tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_no_config_describes_is_refused(tmp_path):
    for model in (torch.nn.Linear(1, 1), zoo.create_model("sd_resnet20", features_only=True)):
        with pytest.raises(zoo.InputError, match="no config can rebuild"):
            zoo.save_model(model, tmp_path)
