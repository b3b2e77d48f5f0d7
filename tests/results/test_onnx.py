"""One file that deploys: its metadata, the commands that take it alone, int8, and the table that compares."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import router
import zoo
from tests.results.test_results import command, plain_accuracy
from tests.training.jobs import FIXED, ROOT, SEARCH, snapshot, summary, train_here
from zoo.deploy import write_exported, write_onnx
from zoo.inference import compare, int8
from zoo.models.macs import count_macs

STORED = Path(__file__).with_name("onnx_v1") / "model.onnx"  # Never write it again: add one for a new version.


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(compare, "SECONDS", 0.01)


@pytest.fixture(scope="module")
def exported(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "run"
    assert train_here(*SEARCH, "--data", shapes, "--output", folder, "--epochs", 3, "--finetune-epochs", 6) == 0
    assert command("export", folder / "model", "--onnx") == 0
    return folder


@pytest.fixture
def run(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "run")


def answer(capsys, *words):
    capsys.readouterr()
    assert command(*words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *words):
    assert command(*words) == 2
    return capsys.readouterr().err


def metadata(path):
    return json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["dynamic-zoo"])


def edited(source, path, **changes):
    model = onnx.load(source)
    onnx.helper.set_model_props(model, {"dynamic-zoo": json.dumps(metadata(source) | changes)} if changes else {})
    onnx.save(model, path)
    return path


def test_a_search_exports_its_own_model_first_and_its_advice_fine_tunes_another(run, capsys, monkeypatch):
    (run / "model" / "model.onnx").unlink()
    monkeypatch.chdir(run.parent)
    assert command("export", run, "--onnx", "--target-macs", 99) == 0
    printed = capsys.readouterr().out
    written = re.findall("Wrote (.*)", printed)
    assert written == [str(run / name / "model.onnx") for name in ("model", "exports/99mmacs")]
    assert answer(capsys, "evaluate", written[0])["top1"] == summary(run)["accuracy"]
    advice = shlex.split(re.search("Fine-tune one with: zoo train (.*)", printed)[1])
    assert train_here(*advice, "--epochs", 1, "--workers", 0, "--device", "cpu") == 0


def test_the_file_alone_scores_and_labels_as_its_model_does(exported, shapes, tmp_path, capsys):
    alone = shutil.copy(exported / "model" / "model.onnx", tmp_path / "alone.onnx")
    assert "--data" in refusal(capsys, "evaluate", alone)
    scores = [answer(capsys, "evaluate", model, "--data", shapes) for model in (alone, exported)]
    assert scores[0]["top1"] == plain_accuracy(exported / "model", shapes / "test") > 0.8
    assert scores[0]["recall"] == scores[1]["recall"]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], abs=1e-4)
    ours, theirs = (answer(capsys, "predict", model, shapes / "test")["images"] for model in (alone, exported))
    for one, other in zip(ours, theirs, strict=True):
        assert one["top"][0] == other["top"][0] | {
            "probability": pytest.approx(other["top"][0]["probability"], abs=1e-4)
        }


@pytest.mark.parametrize("model", ["grey", "colour"])
def test_the_ten_lines_of_the_docs_need_only_onnx_runtime_and_agree_with_predict(model, exported, tmp_path, capsys):
    (code,) = re.findall(r"```python\n(import json.*?)```", (ROOT / "docs" / "results.md").read_text(), re.S)
    assert len([line for line in code.splitlines() if line]) == 10
    shutil.copy(STORED if model == "colour" else exported / "model" / "model.onnx", tmp_path / "model.onnx")
    noise = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(noise).resize((35, 25)).save(tmp_path / "photo.jpg")
    script = f"import sys; sys.modules.update(torch=None, zoo=None, onnx=None)\n{code}print(logits[0].tolist())"
    label, logits = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    top = answer(capsys, "predict", tmp_path / "model.onnx", tmp_path / "photo.jpg")["images"][0]["top"]
    shares = torch.tensor(json.loads(logits)).softmax(0).tolist()
    assert label == top[0]["label"]
    assert [guess["probability"] for guess in top] == pytest.approx([shares[g["index"]] for g in top], abs=1e-5)


def test_a_file_of_version_1_opens_and_gives_what_arithmetic_says(tmp_path, capsys):
    """Its network is the mean of each channel, after a normalisation by (0.5, 0.4, 0.3) and 0.25."""
    image = Image.new("RGB", (16, 16), "white")  # The crop takes the central half.
    image.paste((51, 204, 102), (2, 2, 14, 14))
    image.save(tmp_path / "green.png")
    top = answer(capsys, "predict", STORED, tmp_path / "green.png")["images"][0]["top"]
    assert [guess["label"] for guess in top] == ["grün", "blue", "red"]
    assert [guess["probability"] for guess in top] == pytest.approx(torch.tensor([1.6, 0.4, -1.2]).softmax(0), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pixel_range": [5, 5]}, "pixel_range must go from"),
        ({"version": 4}, "upgrade dynamic-zoo"),
        ({"labels": ["a"]}, "1 labels"),
        ({"std": [0, 1, 1]}, "std[0] must"),
        ({"mean": [0]}, "each of 3 channels"),
        ({"input_size": [3, 9, 9]}, "its graph does not take"),
    ],
)
def test_metadata_that_is_wrong_is_named(changes, words, shapes, tmp_path, capsys):
    message = refusal(capsys, "predict", edited(STORED, tmp_path / "bad.onnx", **changes), shapes / "test")
    assert words in message and "bad.onnx" in message


def test_a_file_that_is_absent_cut_short_or_already_exported_is_refused(shapes, tmp_path, capsys):
    assert "there is no file" in refusal(capsys, "predict", tmp_path / "cut.onnx", shapes)
    (tmp_path / "cut.onnx").write_bytes(STORED.read_bytes()[:100])
    assert "cut.onnx: ONNX Runtime cannot open it" in refusal(capsys, "predict", tmp_path / "cut.onnx", shapes)
    assert "already exported" in refusal(capsys, "export", STORED, "--int8")


def test_a_file_without_metadata_is_mended_as_advised(run, capsys):
    edited(path := run / "model" / "model.onnx", path)
    advice = re.search(r"zoo (export MODEL [-a-z ]+),", refusal(capsys, "evaluate", path))[1]
    assert "Give --force" in refusal(capsys, "export", run / "model", "--onnx")
    assert command(*[run / "model" if word == "MODEL" else word for word in advice.split()]) == 0
    assert answer(capsys, "evaluate", path)["top1"] == summary(run)["accuracy"]


def test_int8_is_calibrated_on_training_images_and_compared_with_float(run, shapes, capsys, monkeypatch):
    seen, quantize = [], int8.quantize
    monkeypatch.setattr(int8, "quantize", lambda m, c, v: seen.extend(x for x, _ in c()) or quantize(m, c, v))
    assert command("export", run / "model", "--int8") == 0
    printed, path = capsys.readouterr().out, run / "model" / "model.int8.onnx"
    cfg = metadata(path)
    assert cfg == metadata(run / "model" / "model.onnx")
    pixels = ((torch.cat(seen) * cfg["std"][0] + cfg["mean"][0]) * 255).round().byte().numpy()
    training = {np.array(Image.open(file)).tobytes() for file in shapes.glob("train/*/*")}
    assert len(pixels) > 60 and {image.tobytes() for image in pixels} <= training
    kernels = [tensor for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 4]
    assert kernels and {tensor.data_type for tensor in kernels} == {onnx.TensorProto.INT8}
    for name, file in (("float", run / "model" / "model.onnx"), ("int8", path)):
        top1, size = answer(capsys, "evaluate", file)["top1"], file.stat().st_size
        assert re.search(rf"(?m)^{name} +{top1:.2%} .* onnxruntime .* {size / 1e6:.3f}$", printed) and top1 > 0.8
    assert "times the latency" in printed


def test_int8_of_a_model_with_no_run_takes_data_and_scores_on_other_images(exported, shapes, tmp_path, capsys):
    model = shutil.copytree(exported / "model", tmp_path / "copy")
    before, only_test = snapshot(model), shutil.copytree(shapes / "test", tmp_path / "few" / "test").parent
    assert "give labelled images with --data" in refusal(capsys, "export", model, "--onnx", "--int8", "--force")
    assert "has none. Give other --data" in refusal(capsys, "export", model, "--int8", "--data", only_test)
    assert snapshot(model) == before
    data = shutil.copytree(shapes / "train", tmp_path / "flat")
    (data / "down" / "0.png").write_text("no image")
    assert "--skip-corrupt" in refusal(capsys, "export", model, "--int8", "--data", data)
    assert command("export", model, "--int8", "--data", data, "--skip-corrupt") == 0
    counts = re.search(r"Calibrated on (\d+) training.*Scored on (\d+) val", capsys.readouterr().out, re.S)
    assert sum(map(int, counts.groups())) == 89


def test_training_on_removes_the_int8_file_of_the_earlier_weights(run):
    assert command("export", run, "--int8", "--target-macs", 99) == 0
    assert (run / "exports" / "99mmacs" / "model.int8.onnx").exists() and (run / "model" / "model.int8.onnx").exists()
    before = (run / "model" / "model.onnx").read_bytes()
    assert train_here("--resume", "--output", run, "--finetune-epochs", 7, "--workers", 0, "--device", "cpu") == 0
    assert [path.read_bytes() != before for path in (run / "model").glob("*.onnx")] == [True]


def test_one_table_compares_a_run_a_saved_model_and_a_file(exported, shapes, tmp_path, capsys):
    other = zoo.create_model("sd_resnet20", num_classes=3, in_chans=1)
    zoo.save_model(other, tmp_path / "other", classes=["plain", "down", "across"], input_size=32)
    alone = Path(shutil.copy(exported / "model" / "model.onnx", tmp_path))
    models = [exported, tmp_path / "other", alone]
    rows = answer(capsys, "evaluate", *models)["models"]
    for model, row in zip(models, rows, strict=True):
        assert answer(capsys, "evaluate", model, "--data", shapes).items() <= row.items()
    assert rows[0]["macs"] == rows[2]["macs"] == pytest.approx(summary(exported)["predicted_macs"] * 1e6)
    assert [row["runtime"] for row in rows] == ["torch", "torch", "onnxruntime"]
    assert rows[1]["ms"] > rows[2]["ms"] > 0
    assert rows[2]["bytes"] == alone.stat().st_size
    assert rows[1]["bytes"] == pytest.approx((tmp_path / "other" / "model.safetensors").stat().st_size, rel=0.02)
    assert command("evaluate", exported, alone, "--runtime", "onnxruntime") == 0
    header, *lines, note = capsys.readouterr().out.splitlines()
    assert all(title in header for title in ("top-1", "latency", "MMACs", "size")) and "12 test images" in note
    assert [line.split()[:2] for line in lines] == [[str(m), f"{rows[0]['top1']:.2%}"] for m in (exported, alone)]
    assert all("onnxruntime" in line for line in lines)


def test_runs_that_hold_out_different_images_are_flagged_until_given_a_test_set(shapes, tmp_path, capsys):
    runs = [tmp_path / seed for seed in "01"]
    for run in runs:
        assert train_here(*FIXED, "--epochs", 0.1, "--data", shapes / "train", "--seed", run.name, "--output", run) == 0
    assert command("evaluate", *runs) == 0
    assert "Give a test set as --data" in capsys.readouterr().err
    assert command("evaluate", *runs, "--data", shapes / "test") == 0
    assert "different images" not in capsys.readouterr().err


def test_a_search_over_ones_own_modules_deploys_as_its_refusal_advises(shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    choice = router.Choice([nn.Conv2d(1, 8, 3), nn.Conv2d(1, 8, 5, padding=1)], costs=[1, 2])
    net = nn.Sequential(choice, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    options = {"epochs": 1, "finetune_epochs": 4, "batch_size": 12, "workers": 0, "device": "cpu", "output": "run"}
    result = zoo.search(net, shapes, quiet=True, **options)
    advice = re.search(r"call (zoo\..*\));", refusal(capsys, "evaluate", "run"))[1]
    path = eval(advice, {"zoo": zoo, "result": result, "input_shape": (1, 12, 12)})
    found = answer(capsys, "evaluate", path, "--data", shapes)
    assert found["recall"] == result.summary["recall"] and found["top1"] > 0.5
    assert metadata(path)["mean"] == list(zoo.data.load_data(str(shapes)).mean)


def test_a_plain_module_needs_its_normalisation_and_takes_it_as_advised(shapes, tmp_path, capsys):
    net, path = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)), tmp_path / "plain.onnx"
    assert "mean=..., std=..." in refusal(capsys, "predict", write_onnx(net, (3, 4, 6), path), shapes / "test")
    write_onnx(net, (3, 4, 6), path, mean=0.5, std=torch.full((3,), 0.25))
    assert (metadata(path)["mean"], metadata(path)["crop_pct"], metadata(path)["macs"]) == ([0.5] * 3, 1, 6)
    assert {g["label"] for g in answer(capsys, "predict", path, shapes / "test")["images"][0]["top"]} == {"0", "1"}
    for wrong, words in (
        ({"classes": "abc"}, "3 names"),
        ({"mean": 0}, "both"),
        ({"mean": [0, 0], "std": 1}, "each of 3"),
    ):
        with pytest.raises(zoo.InputError, match=words):
            write_onnx(net, (3, 4, 6), path, **wrong)


def test_a_model_with_a_choice_is_exported_on_its_likeliest_route(tmp_path):
    net = router.attach(nn.Sequential(router.Choice([nn.Conv2d(1, 2, 1), nn.Conv2d(1, 2, 1)]), nn.Flatten())).eval()
    net[0].logits.data[1], images = 5, torch.randn(3, 1, 2, 2)
    program = torch.export.load(write_exported(net, (1, 2, 2), tmp_path / "net.pt2")).module()
    torch.testing.assert_close(program(images), net[0].candidates[1](images).flatten(1))


def test_macs_include_attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    tokens = 5
    assert count_macs(nn.Sequential(nn.Flatten(1, 2), layer), (1, tokens, 8)) == tokens * (
        4 * 64 + 2 * 128 + 2 * tokens * 8
    )
