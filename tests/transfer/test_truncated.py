"""A truncated model computes its first stages, and saves, opens and exports like any other."""

import copy
import json
import math
import pickle
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import zoo
from tests.elastic.test_families import RESNET, VIT
from tests.models.helpers import edit, predict, stir
from zoo.costs.onnx_export import onnx_bytes
from zoo.factory import truncated
from zoo.models.truncated import Truncation

STORED = Path(__file__).parent / "stored_v3"  # Written by version 3 of the format. Never write it again.
X = torch.linspace(-1, 1, 2 * 3 * 40 * 40).mul(50).sin().view(2, 3, 40, 40)
CASES = {
    "resnet": ("resnet18", RESNET, Truncation(2, "2x2"), lambda x: F.adaptive_avg_pool2d(x, 2)),  # Of a 5x5 map.
    "mobilenet": ("mobilenetv3_small_050", {}, Truncation(2, "max"), lambda x: x.amax((2, 3))),
    "efficientnet": ("test_efficientnet", {}, Truncation(3, "avg"), lambda x: x.mean((2, 3))),
    "convnext": ("test_convnext", {}, Truncation(0, "4x4"), lambda x: F.avg_pool2d(x, 4, 2)),
    "vit": ("vit_tiny_patch16_224", VIT | {"img_size": 40}, Truncation(0, "2x2"), lambda x: F.avg_pool2d(x, 3, 2)),
}


def whole(name):
    return stir(zoo.create_model(f"timm/{CASES[name][0]}", num_classes=5, image_size=40, **CASES[name][1])).eval()


@pytest.mark.parametrize("name", CASES)
def test_a_truncated_model_is_its_first_stages_in_pytorch_in_its_folder_and_in_onnx(name, tmp_path):
    model, (_, _, truncation, pool) = whole(name), CASES[name]
    kind, weights = type(model), sum(p.numel() for p in model.parameters())
    (features,) = model.forward_intermediates(X, [truncation.last], norm=name == "vit", intermediates_only=True)
    head = truncated(model, truncation).get_classifier()
    torch.nn.init.normal_(head.weight, std=0.1)
    expected = F.linear(pool(features).flatten(1), head.weight, head.bias).detach()
    assert type(model) is kind and sum(p.numel() for p in model.parameters()) < weights
    torch.testing.assert_close(predict(model, X), expected)
    assert torch.equal(predict(zoo.create_model(zoo.save_model(model, tmp_path)), X), predict(model, X))
    (found,) = onnxruntime.InferenceSession(onnx_bytes(model, [X])).run(None, {"input": X.numpy()})
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_reset_classifier_keeps_the_pooling_and_changes_only_that_copy(name, tmp_path):
    model = stir(truncated(whole(name), CASES[name][2]))
    logits, head = predict(model, X), model.get_classifier()
    (twin := pickle.loads(pickle.dumps(model))).reset_classifier(0)
    features = predict(twin, X)
    assert features.shape == (2, twin.head_hidden_size)
    torch.testing.assert_close(F.linear(features, head.weight, head.bias), logits)
    (twin := copy.deepcopy(model)).reset_classifier(3)
    assert predict(stir(twin), X).shape == (2, 3) and torch.equal(predict(model, X), logits)
    assert torch.equal(predict(zoo.create_model(zoo.save_model(twin, tmp_path)), X), predict(twin, X))
    with pytest.raises(zoo.InputError, match="takes no global_pool"):
        twin.reset_classifier(3, "max")


def test_the_stored_sample_of_version_3_opens():
    expected = torch.tensor(json.loads((STORED / "expected.json").read_text()))
    torch.testing.assert_close(predict(zoo.create_model(STORED / "model"), X), expected, atol=1e-5, rtol=1e-4)


def test_a_saved_one_takes_other_classes_or_none_and_is_truncated_again(tmp_path):
    assert predict(zoo.create_model(STORED / "model", num_classes=7), X).shape == (2, 7)
    model = zoo.create_model(STORED / "model")
    assert predict(zoo.create_model(STORED / "model", num_classes=0), X).shape == (2, model.fc.in_features)
    stir(truncated(model, Truncation(1, "max")))
    assert torch.equal(predict(zoo.create_model(zoo.save_model(model, tmp_path)), X), predict(model, X))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("last", 9, "no level 9 to end at: it can end at 1, 2, 3"), ("pooling", "sum", "elastic.truncation.pooling")],
)
def test_a_damaged_truncation_is_refused(tmp_path, field, value, message):
    edit(shutil.copytree(STORED / "model", tmp_path / "model") / "config.json", f"elastic.truncation.{field}", value)
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(tmp_path / "model")


@pytest.mark.parametrize("trained", [False, True])
def test_a_fresh_head_starts_at_chance_and_passes_gradients_on(trained, tmp_path):
    name = "timm/mobilenetv3_small_050"
    weights = zoo.save_model(zoo.create_model(name, num_classes=12), tmp_path) if trained else None
    model = zoo.create_model(name, num_classes=10, weights=weights)
    (loss := F.cross_entropy(model(torch.randn(20, 3, 32, 32)), torch.arange(20) % 10)).backward()
    assert loss.item() == pytest.approx(math.log(10), abs=0.02) and model.conv_stem.weight.grad.any()


def test_a_head_over_published_weights_starts_at_chance_unless_it_is_theirs(monkeypatch):
    name = "timm/mobilenetv3_small_050"
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    fresh, own = (zoo.create_model(name, pretrained=True, num_classes=count).classifier for count in (10, 1000))
    assert fresh.weight.norm(dim=1).max() < 0.02 and own.weight.norm(dim=1).min() > 0.2
