"""What people do with a finished search: export, score, label, retrain, and read its report."""

import csv
import io
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import zoo
from tests.training.jobs import SEARCH, SMALL, rows, snapshot, summary, train_here
from zoo.cli import main

MARKUP, FORMULA = "<img src=x onerror=alert(1)>", "=1+1"


def command(*words):
    return main(list(map(str, words)))


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    folder = shutil.copytree(shapes, tmp_path_factory.mktemp("named") / "a<b>c")
    for split in folder.iterdir():
        (split / "across").rename(split / MARKUP)
        (split / "down").rename(split / FORMULA)
    return folder


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert train_here(*SEARCH, "--data", data, "--output", folder, "--epochs", 6, "--finetune-epochs", 6) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def plain_logits(folder, files):
    """With none of the library's image code."""
    model = zoo.create_model(folder).eval()
    pixels = torch.tensor(np.stack([np.array(Image.open(file)) for file in files]))[:, None] / 255
    with torch.no_grad():
        return model((pixels - model.pretrained_cfg["mean"][0]) / model.pretrained_cfg["std"][0])


def plain_accuracy(folder, split):
    files, classes = sorted(split.glob("*/*")), sorted(path.name for path in split.iterdir())
    guesses = plain_logits(folder, files).argmax(1)
    return np.mean([classes[guess] == file.parent.name for guess, file in zip(guesses, files, strict=True)])


def test_export_writes_a_recalibrated_network_and_a_point_of_the_front_for_each_budget(run, data):
    supernet = zoo.create_model(run / "supernet")
    budgets = [round(cost + 1e-4, 4) for cost in supernet.cost_range()]
    assert command("export", run, "--target-macs", *budgets) == 0
    exports = json.loads((run / "front.json").read_text())["exports"]
    assert [export["target"] for export in exports] == budgets
    for export in exports:
        network, inherited = zoo.create_model(run / export["folder"]), supernet.export(export["target"])
        assert export["predicted"] <= export["target"]
        assert export["val_accuracy"] == pytest.approx(plain_accuracy(run / export["folder"], data / "val"))
        assert all(map(torch.equal, network.parameters(), inherited.parameters()))
        assert not torch.equal(network.head.bn.running_var, inherited.head.bn.running_var)
        assert export["folder"] in (run / "report.html").read_text()
    before = snapshot(run)
    assert command("export", run, "--target-macs", *budgets) == 0
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target-macs", 9, 1e-9], "below the cheapest"),
        (["--target-ms", 9], "--target-macs"),
        (["--data", "nowhere"], "'nowhere' is neither a path"),
    ],
)
def test_a_refused_export_changes_nothing(run, flags, message, capsys):
    before = snapshot(run)
    assert command("export", run, *flags) == 2
    assert message in capsys.readouterr().err
    assert snapshot(run) == before


def test_export_refuses_other_data_than_the_searchs(run, shapes, capsys):
    assert command("export", run, "--data", shapes) == 2
    assert "not the data that the search ran on" in capsys.readouterr().err


def test_onnx_and_torch_export_files_give_the_models_logits_at_any_batch_size(run):
    assert command("export", run / "model", "--onnx", "--torch-export") == 0
    model, program = zoo.create_model(run / "model").eval(), torch.export.load(run / "model" / "model.pt2").module()
    session = onnxruntime.InferenceSession(run / "model" / "model.onnx")
    for size in (1, 5):
        images = torch.randn(size, 1, 12, 12)
        (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        torch.testing.assert_close(torch.tensor(logits), model(images), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(program(images), model(images), atol=1e-4, rtol=1e-4)


def test_evaluate_and_the_summary_agree_with_a_plain_count(finished, data, capsys):
    assert command("evaluate", finished, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["split"], found["images"]) == ("test", 12)
    assert found["top1"] == summary(finished)["accuracy"] == plain_accuracy(finished / "model", data / "test")
    assert found["top1"] > 0.8


def test_predict_gives_the_models_probabilities_and_goes_on_past_a_bad_file(finished, data, tmp_path, capsys):
    files = sorted(data.glob("test/*/0.png"))
    (tmp_path / "bad.jpg").write_text("no image")
    assert command("predict", finished, tmp_path / "bad.jpg", *files, "--json") == 1
    printed = capsys.readouterr()
    bad, *images = json.loads(printed.out)["images"]
    assert "error" in bad
    assert "bad.jpg" in printed.err
    for image, shares in zip(images, plain_logits(finished / "model", files).softmax(1).numpy(), strict=True):
        assert [guess["probability"] for guess in image["top"]] == pytest.approx(sorted(shares)[::-1], abs=1e-4)
        assert image["top"][0]["label"] == summary(finished)["classes"][shares.argmax()]


def test_class_names_stay_text_in_a_spreadsheet(finished, data, capsys):
    assert command("predict", finished, data / "test" / "plain" / "0.png", "--csv") == 0
    assert {row["label"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))} == {MARKUP, "'=1+1", "plain"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text + "\n"


def test_the_report_is_self_contained_and_keeps_names_as_text(finished):
    page = Page(finished / "report.html")
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert MARKUP in page.text
    assert "a<b>c" in page.text
    assert f"{summary(finished)['accuracy']:.2%}" in page.text
    assert all(name in page.text for name in summary(finished)["candidates"])
    assert page.tags.count("svg") >= 3 + len(summary(finished)["candidates"])


def test_a_saved_model_is_fine_tuned_or_with_a_flag_retrained(finished, data, tmp_path):
    first_losses = []
    for name, flags in (("tuned", []), ("fresh", ["--scratch"])):
        options = ["--model", finished / "model", "--data", data, "--epochs", 1, "--output", tmp_path / name]
        assert train_here(*SMALL, *options, *flags) == 0
        assert summary(tmp_path / name)["architecture"] == summary(finished)["architecture"]
        first_losses.append(rows(tmp_path / name)[0]["loss"])
    assert first_losses[0] < 0.8 < 1 < first_losses[1]
