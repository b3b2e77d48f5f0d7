"""Saving, opening and pricing elastic supernets and their exports."""

import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import torchvision

import zoo
from tests.elastic.test_families import RESNET, VIT, elastic, route_of, trained
from tests.models.helpers import cost_of, edit, predict, rows_of, stir
from zoo.costs import open_table
from zoo.deploy import write_onnx
from zoo.latency import Setup

# Written by version 1 of the format. Never write these again.
STORED = Path(__file__).parent / "stored_v1"
X = torch.linspace(-1, 1, 2 * 3 * 32 * 32).mul(50).sin().view(2, 3, 32, 32)
SOURCES = {
    "resnet": lambda: zoo.create_model("timm/resnet18", num_classes=5, **RESNET),
    "vit": lambda: zoo.create_model("timm/vit_tiny_patch16_224", num_classes=5, **VIT),
    "from timm": lambda: timm.create_model("test_vit", num_classes=5, img_size=32),
    "from torchvision": lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
}


def mixed_path(supernet):
    return [index % len(row) for index, row in enumerate(rows_of(supernet))]


@pytest.mark.parametrize("name", SOURCES)
def test_an_export_and_its_supernet_open_from_their_folders(name, tmp_path):
    supernet = elastic(stir(SOURCES[name]()))
    supernet.steer(sum(supernet.cost_range()) / 2, "linear")
    for choice in supernet.gates().values():
        torch.nn.init.normal_(choice.logits)
    network = supernet.subnet(mixed_path(supernet))
    opened = zoo.create_model(zoo.save_model(network, tmp_path / "export", classes=list("abcde")))
    assert torch.equal(predict(opened, X), predict(network, X)) and repr(opened) == repr(network)
    assert opened.pretrained_cfg["input_size"] == (3, 32, 32) and not hasattr(opened, "router")
    again = zoo.create_model(zoo.save_model(supernet, tmp_path / "supernet"))
    assert torch.equal(predict(again, X), predict(supernet, X))
    for asked in (rows_of, lambda m: m.labels(), lambda m: (m.budget, m.latency_loss, m.cost_range())):
        assert asked(again) == asked(supernet)
    saved = zoo.save_model(again.subnet(mixed_path(again)), tmp_path / "second", classes=list("abcde"))
    assert (saved / "config.json").read_text() == (tmp_path / "export" / "config.json").read_text()


def test_an_export_can_be_fine_tuned_for_other_classes_and_cut_again(tmp_path):
    supernet = elastic(stir(SOURCES["resnet"]()))
    folder = zoo.save_model(supernet.subnet([0, 2, 2, 3, 4]), tmp_path / "first")
    tuned = zoo.create_model(folder, num_classes=2, drop_rate=0.5)
    assert tuned(X).shape == (2, 2) and len(tuned.router.route) == 4
    assert torch.equal(predict(zoo.create_model(zoo.save_model(tuned, tmp_path / "tuned")), X), predict(tuned, X))
    smaller = elastic(zoo.create_model(folder)).subnet([1, 0, 1, 1])
    assert torch.equal(predict(zoo.create_model(zoo.save_model(smaller, tmp_path / "next")), X), predict(smaller, X))


def test_a_model_that_no_name_rebuilds_is_not_saved(tmp_path):
    network = elastic(timm.create_model("test_resnet", act_layer="gelu")).export()
    with pytest.raises(zoo.InputError, match="no config can rebuild"):
        zoo.save_model(network, tmp_path)


def test_the_stored_samples_of_version_1_open():
    expected = json.loads((STORED / "expected.json").read_text())
    supernet = zoo.create_model(STORED / "supernet")
    assert (supernet.cost_unit, cost_of(supernet, expected["path"])) == ("ms", pytest.approx(expected["cost"]))
    assert open_table(STORED / "latency.json") == supernet.cost_table
    for network in (zoo.create_model(STORED / "export"), supernet.subnet(expected["path"])):
        torch.testing.assert_close(predict(network, X), torch.tensor(expected["logits"]))


@pytest.mark.parametrize(
    ("folder", "field", "value", "message"),
    [
        ("export", "elastic.version", 4, "elastic.version is 4.*upgrade"),
        ("export", "elastic.widths", {"head": [8]}, "'head', which is no block"),
        ("export", "elastic.widths", {"blocks.0": [8, 999]}, r"widths \[8, 999\], but it has \[16, 32\]"),
        ("export", "elastic.widths", {"blocks.0": [4, 8]}, r"in groups of \[8, 1\]"),
        ("export", "elastic.widths", {"blocks.0": "wide"}, "elastic.widths"),
        ("export", "elastic", ..., "do not fit the model"),
        ("supernet", "elastic.search.costs.blocks", {}, "other candidates of blocks.0"),
        ("supernet", "elastic.search.costs.fixed", -1, "fixed must be"),
    ],
)
def test_a_damaged_config_is_refused_by_its_field(tmp_path, folder, field, value, message):
    edit(shutil.copytree(STORED / folder, tmp_path / folder) / "config.json", field, value)
    with pytest.raises(zoo.InputError, match=message):
        zoo.create_model(tmp_path / folder)


def test_an_export_with_fewer_heads_and_a_dropped_block_is_written_as_onnx(tmp_path):
    network = elastic(trained("tv_vit").float()).subnet([2, 0])
    session = onnxruntime.InferenceSession(write_onnx(network, (3, 32, 32), tmp_path / "model.onnx"))
    torch.testing.assert_close(torch.tensor(session.run(None, {"input": X.numpy()})[0]), predict(network, X))


def test_timed_costs_rise_with_width_and_can_be_restored():
    supernet, other = (elastic(trained("vit").float()) for _ in range(2))
    state = torch.get_rng_state()
    supernet.price(Setup(batch_size=2), seconds=0)
    assert torch.equal(state, torch.get_rng_state())
    assert supernet.cost_unit == "ms" and supernet.cost_range()[0] > 0 and supernet.cost_table.setup.batch_size == 2
    assert all(row[0] == 0 < row[1] and list(row) == sorted(row) for row in rows_of(supernet))
    other.price(json.loads(json.dumps(supernet.cost_table.to_dict())))
    assert rows_of(other) == rows_of(supernet) and other.cost_table == supernet.cost_table
    with pytest.raises(zoo.InputError, match="other candidates"):
        elastic(trained("vit"), widths=[0.5]).price(supernet.cost_table)
    other.price(None)
    assert other.cost_unit == "MMACs"


def test_a_pruned_model_is_timed_in_onnx_runtime():
    supernet = elastic(trained("tv_mobilenetv3").float(), widths=[0.5])
    supernet.price(Setup(runtime="onnxruntime"), seconds=0)
    assert all(row[-1] > 0 for row in rows_of(supernet)) and supernet.cost_table.setup.runtime == "onnxruntime"


def test_a_pretrained_resnet50_is_its_largest_route_and_exports(real_hub, tmp_path):
    stock = zoo.create_model("timm/resnet50.a1_in1k", pretrained=True)
    supernet = elastic(stock)
    torch.testing.assert_close(predict(supernet, X), predict(stock, X), rtol=1e-3, atol=1e-3)
    path = [2] * 16
    opened = zoo.create_model(zoo.save_model(supernet.subnet(path), tmp_path))
    assert sum(p.numel() for p in opened.parameters()) < 0.5 * sum(p.numel() for p in stock.parameters())
    with supernet.router.replay(route_of(supernet, path)):
        torch.testing.assert_close(predict(opened, X), predict(supernet, X), rtol=1e-3, atol=1e-3)
