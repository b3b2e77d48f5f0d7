"""A model with early exits as a saved folder, and as ONNX."""

import json
import shutil
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import zoo
from zoo.deploy import write_exported, write_onnx
from zoo.deploy.runtime import OnnxModel

from .nets import FAMILIES, by_hand, images_for, stirred, with_exits

STORED = Path(__file__).with_name("stored_v3")
OTHERS = {
    "timm": lambda: zoo.add_early_exits(timm.create_model("test_vit", img_size=32, num_classes=5)),
    "torchvision": lambda: zoo.add_early_exits(torchvision.models.squeezenet1_1(num_classes=5), image_size=32),
}


@pytest.mark.parametrize("family", ["sd_resnet", "timm convnext", *OTHERS])
def test_a_saved_model_opens_with_its_exits_and_thresholds(family, tmp_path):
    model = stirred(OTHERS[family]()) if family in OTHERS else with_exits(family)
    opened, images = zoo.create_model(zoo.save_model(model, tmp_path)), images_for(model)
    assert opened.training and opened.threshold == model.threshold
    assert hasattr(opened, "router") == hasattr(model, "router")
    assert torch.equal(opened.eval()(images), model(images))


@pytest.mark.parametrize("name", ["maps", "tokens"])
def test_stored_models_give_the_logits_that_they_gave(name):
    model, case = zoo.create_model(STORED / name).eval(), load_file(STORED / name / "case.safetensors")
    for each in [model, *map(OnnxModel.open, (STORED / name).glob("*.onnx"))]:
        logits, exits = each.forward_early(case["images"])
        assert_close(logits, case["logits"], rtol=1e-4, atol=1e-5)
        assert exits.tolist() == case["exits"].tolist() and len(exits.unique()) == 3


def test_other_classes_keep_the_necks_and_a_backbone_has_no_exits(tmp_path):
    saved, other = zoo.create_model(STORED / "maps"), zoo.create_model(STORED / "maps", num_classes=7)
    assert [logits.shape[1] for logits in other(images_for(other))] == [7] * 3
    assert torch.equal(other.exits[1].neck[0].weight, saved.exits[1].neck[0].weight)
    fresh = zoo.create_model(STORED / "maps", scratch=True)
    assert not torch.equal(fresh.exits[1].neck[0].weight, saved.exits[1].neck[0].weight)
    assert other.thresholds == fresh.thresholds == {}
    plain = zoo.create_model(zoo.save_model(fresh.model, tmp_path), weights=STORED / "maps")
    assert_close(plain.state_dict(), saved.model.state_dict())
    for options in ({"features_only": True}, {"num_classes": 0}):
        assert not hasattr(zoo.create_model(STORED / "maps", **options), "exits")


def test_opening_runs_no_large_image():
    sizes = []
    with nn.modules.module.register_module_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape)):
        assert len(zoo.create_model(STORED / "maps", image_size=1024).exits) == 2
    assert not sizes


def test_an_extracted_route_is_saved_with_its_thresholds(tmp_path):
    model = with_exits("sd_resnet")
    model.threshold = [float("inf"), 0.25]
    zoo.save_model(zoo.extract(model, model.router.likeliest()), tmp_path)
    assert zoo.create_model(tmp_path, model=zoo.add_early_exits(FAMILIES["sd_resnet"]())).threshold == [2, 0.25]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(version=99), "version is 99.*upgrade"),
        (lambda config: config["exits"].update(threshold=[0.5]), "threshold has 1 entries"),
        (lambda config: config["exits"].update(threshold="high"), "exits.threshold"),
        (lambda config: config["exits"]["heads"][0].update(after="__class__"), "after '__class__', which is no module"),
        (lambda config: config["exits"]["heads"][0].update(after="classifier"), "exits do not fit"),
        (lambda config: config["exits"]["heads"][0].update(width=10**9), r"heads\[0\].width must be"),
        (lambda config: config["exits"]["heads"][0].update(width=32), "exits.0.neck.0.weight has shape"),
    ],
)
def test_a_damaged_config_is_named(edit, message, tmp_path):
    path = shutil.copytree(STORED / "maps", tmp_path / "model") / "config.json"
    edit(config := json.loads(path.read_text()))
    path.write_text(json.dumps(config))
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(path.parent)


@pytest.mark.parametrize(("family", "exits"), [("sd_resnet", 2), ("timm vit", 1)])
def test_the_onnx_file_gives_each_image_its_own_exits_logits(family, exits, tmp_path):
    model = with_exits(family, exits)
    path, images = write_onnx(model, model.pretrained_cfg["input_size"], tmp_path / "model.onnx"), images_for(model)
    onnx.checker.check_model(path, full_check=True)
    assert b".py" not in path.read_bytes()
    assert path.stat().st_size < 4 * sum(weight.numel() for weight in model.parameters()) + 100_000
    session, (expected, _) = onnxruntime.InferenceSession(path), by_hand(model, images)
    for rows in (slice(None), *(slice(at, at + 1) for at in range(12))):
        (logits,) = session.run(None, {"input": images[rows].numpy()})
        assert_close(torch.from_numpy(logits), expected[rows], rtol=1e-4, atol=1e-4)


def test_onnx_runtime_runs_later_layers_only_on_the_images_that_stay(tmp_path):
    case, options = load_file(STORED / "maps" / "case.safetensors"), onnxruntime.SessionOptions()
    path = write_onnx(zoo.create_model(STORED / "maps"), (3, 16, 16), tmp_path / "model.onnx")

    def convolved(images):
        """How many convolutions ran at each batch size."""
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / f"profile{len(images)}")
        (session := onnxruntime.InferenceSession(path, options)).run(None, {"input": images.numpy()})
        events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
        return Counter(e["output_type_shape"][0]["float"][0] for e in events if "Conv" in e.get("op_name", ""))

    sizes = convolved(case["images"])
    assert list(sizes) == [int((case["exits"] >= at).sum()) for at in range(3)]
    assert convolved(case["images"][case["exits"] == 0][:1]) == {1: sizes[len(case["images"])]}


def test_an_exit_that_is_off_is_left_out_of_the_file(tmp_path):
    model = zoo.create_model(STORED / "maps").eval()
    for threshold, branches in (([2, model.threshold[1]], 1), (2, 0)):
        model.threshold = threshold
        opened = OnnxModel.open(path := write_onnx(model, (3, 16, 16), tmp_path / "model.onnx"))
        assert onnx.printer.to_text(onnx.load(path)).count(" If ") == branches
        assert opened.metadata.version == (3 if branches else 1)
        assert_close(opened(images := images_for(model)), model(images), rtol=1e-4, atol=1e-5)


def test_what_cannot_hold_exits_is_refused(tmp_path):
    model = zoo.create_model(STORED / "maps")
    with pytest.raises(zoo.InputError, match="only ONNX files hold early exits"):
        write_exported(model, (3, 16, 16), tmp_path / "model.pt2")
    with pytest.raises(zoo.InputError, match="not inside another module"):
        write_onnx(nn.Sequential(model), (3, 16, 16), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
