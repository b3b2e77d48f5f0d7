"""The weights that come with the package. They are scored on the 2,000 test images of the built-in sample."""

import re

import numpy as np
import onnxruntime
import pytest
import torch

import zoo
from tests.training.jobs import summary, train_here
from zoo.cli import main
from zoo.costs import Setup
from zoo.data.named import read_sample
from zoo.models.own_names import PACKAGED
from zoo.pretrained.catalog import packaged_folder
from zoo.supernets.pricing import Timing

SUPERNET = "proxyless_fashion_supernet"
SAMPLING = 0.02  # Three standard errors of an accuracy on so few images.


@pytest.fixture(scope="module")
def sample():
    return read_sample()


def images_for(model, store, count=None):
    cfg = model.pretrained_cfg
    return (torch.from_numpy(store.pixels[:count]).permute(0, 3, 1, 2) / 255 - cfg["mean"][0]) / cfg["std"][0]


@torch.no_grad()
def accuracy(model, sample, count=None):
    logits = torch.cat([model.eval()(part) for part in images_for(model, sample.test, count).split(50)])
    return float(np.mean(logits.argmax(1).numpy() == sample.test.labels[:count]))


def card(name):
    text = (packaged_folder(name) / "README.md").read_text()
    assert f"zoo train --model {name} " in text and "Zalando" in text
    return re.findall(r"(?m)^\| (?:([\d.]+) \| )?`(.*)` \|.* ([\d.]+)% \|$", text)


def test_the_three_fit_in_four_megabytes():
    files = [path for path in packaged_folder("any").parent.rglob("*") if path.is_file()]
    assert {"proxyless_fashion", SUPERNET, "slim_fashion"} == set(PACKAGED) <= set(zoo.list_models(pretrained=True))
    assert sum(path.stat().st_size for path in files) <= 4_000_000


@pytest.mark.parametrize("name", PACKAGED)
def test_each_scores_as_its_card_says(name, sample):
    model, rows = zoo.create_model(name, pretrained=True), card(name)
    assert model.pretrained_cfg["label_names"] == [*sample.classes] and float(rows[-1][2]) == PACKAGED[name]
    for size, layout, top1 in dict.fromkeys([rows[0], rows[-1]]):
        network = model
        if size:
            network = model.export(float(size)) if name == SUPERNET else zoo.extract(model, model.route(float(size)))
        assert str(network.architecture) == layout
        assert accuracy(network, sample) == pytest.approx(float(top1) / 100, abs=SAMPLING)


def test_the_supernets_networks_need_no_recalibration(sample):
    supernet, gains = zoo.create_model(SUPERNET, pretrained=True, seed=0), []
    for _ in range(4):
        before = accuracy(network := zoo.extract(supernet, supernet.router.sample()), sample, 500)
        zoo.recalibrate(network, images_for(network, sample.train, 500))
        gains.append(accuracy(network, sample, 500) - before)
        assert before > 0.87
    assert np.mean(gains) < 0.005


def test_a_budget_gives_a_network_with_no_data_and_no_training(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["export", SUPERNET, "--pretrained", "--target-macs", "1", "3"]
    assert main(command) == 0
    for budget in (1, 3):
        network = zoo.create_model(folder := tmp_path / f"{SUPERNET}-{budget}mmacs")
        assert budget / 2 < network.architecture.macs(1, 28, 10) / 1e6 <= budget and (folder / "seen.npz").is_file()
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (logits,) = session.run(None, {"input": images_for(network, sample.test, 500).numpy()})
    assert np.mean(logits.argmax(1) == sample.test.labels[:500]) > 0.88
    assert main(command) == 2 and "--force" in capsys.readouterr().err


@pytest.mark.parametrize(("budget", "least", "most"), [(3, 1.5, 3), (0.4, 0.45, 0.46)])  # Then none fits: the cheapest.
def test_a_network_that_measures_over_its_budget_gives_way_to_a_cheaper(budget, least, most, tmp_path, monkeypatch):
    def ms(network):
        return network.architecture.macs(1, 28, 10) / 1e6

    monkeypatch.setattr("zoo.supernets.staged.measure_modules", lambda pairs, *_, **__: [ms(n) / 2 for n, _ in pairs])
    monkeypatch.setattr("zoo.inference.export_supernet.timed", lambda _, n, __: Timing(ms(n), str(Setup()), True))
    assert main(["export", SUPERNET, "--pretrained", "--target-ms", str(budget), "--output", str(tmp_path)]) == 0
    assert least < ms(zoo.create_model(tmp_path)) <= most


def test_another_supernet_takes_its_statistics_from_the_users_images(shapes, tmp_path, capsys):
    saved = zoo.save_model(zoo.create_model("convnet_supernet", num_classes=3, layout="c8p max"), tmp_path / "saved")
    command = ["export", str(saved), "--target-macs", "1", "--output", str(tmp_path / "net")]
    assert main(command) == 2 and "give them with --data" in capsys.readouterr().err
    assert main([*command, "--data", str(shapes)]) == 0
    assert zoo.create_model(tmp_path / "net").stem.layers.bn0.running_mean.all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{SUPERNET} --target-macs 2", "has random weights"),
        (f"{SUPERNET} --pretrained --target-macs 0.1", "below the cheapest network"),
        ("proxyless_fashion --pretrained --target-ms 1", "or a supernet, and proxyless_fashion is none"),
    ],
)
def test_a_budget_that_cannot_be_served_writes_nothing(words, message, tmp_path, capsys):
    assert main(["export", *words.split(), "--output", str(tmp_path / "net")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "net").exists()


def test_a_fine_tuning_validates_only_on_images_that_the_weights_were_not_trained_on(tmp_path, capsys):
    flags = ["--model", "slim_fashion", "--pretrained", "--epochs", 0, "--workers", 0, "--output", tmp_path]
    assert train_here(*flags) == 0
    assert re.search(r"trained on 7,\d{3} of these images, so val holds only others", "".join(capsys.readouterr()))
    assert min(row["accuracy"] for row in summary(tmp_path)["widths"]) > 0.87


def test_a_head_that_was_fitted_at_one_width_still_learns_the_narrowest(sample, tmp_path):
    pixels, labels = np.rot90(sample.train.pixels[:900], axes=(1, 2)), sample.train.labels[:900]
    np.savez(tmp_path / "turned.npz", x_train=pixels, y_train=9 - labels)
    flags = ["--model", "slim_fashion", "--pretrained", "--data", tmp_path / "turned.npz", "--epochs", 3]
    assert train_here(*flags, "--workers", 0, "--output", tmp_path / "run") == 0
    assert min(row["accuracy"] for row in summary(tmp_path / "run")["widths"]) > 0.5


def test_data_for_int8_leaves_the_statistics_alone_and_a_later_export_leaves_no_stale_file(sample, tmp_path):
    command = ["export", SUPERNET, "--pretrained", "--output", str(folder := tmp_path / "net"), "--force"]
    assert main([*command, "--target-macs", "2", "--int8", "--data", "sample"]) == 0
    assert (folder / "model.int8.onnx").is_file()
    stored = zoo.create_model(SUPERNET, pretrained=True).export(2).state_dict()
    torch.testing.assert_close(zoo.create_model(folder).state_dict(), stored)
    assert main([*command, "--target-macs", "1"]) == 0 and not (folder / "model.int8.onnx").exists()
    x = images_for(network := zoo.create_model(folder).eval(), sample.test, 2)
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), network(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["slim_fashion", "timm/slim_fashion"])
def test_a_score_leaves_out_the_images_that_the_weights_were_trained_on(name, capsys):
    assert main(["evaluate", name, "--pretrained", "--data", "sample", "--split", "val", "--seed", "0"]) == 0
    assert re.search(r"left out 4\d\d of 500 images", capsys.readouterr().err)
