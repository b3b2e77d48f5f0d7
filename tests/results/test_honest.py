"""Through the commands: scores count only new images, deep images keep their scale, and files hold no paths."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.data.files import make_folder
from tests.results.test_onnx import answer, metadata, refusal
from tests.results.test_results import command
from tests.training.jobs import FIXED, SMALL, summary, train_here, write_shapes
from zoo.runs import rosters, seen
from zoo.runs.summary import model_name

STORED = Path(__file__).with_name("deep_v2")  # Never write it again: add a folder for a new version.


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run whose val images were held out by a seed of its own. Its data lies beside it."""
    root = tmp_path_factory.mktemp("first")
    data = write_shapes(root / "data", [("train", 20)])
    assert train_here(*FIXED, "--epochs", 0.2, "--seed", 3, "--data", data, "--output", root / "run") == 0
    return root / "run"


def val_of(run):
    return np.flatnonzero(rosters.load(run).rows["train"]["split"] == 2).tolist()


@pytest.mark.parametrize("start", ["model", "weights file", "copy", "run with no record"])
def test_a_model_trained_further_keeps_its_held_out_images(first, start, tmp_path, capsys):
    data, model = shutil.copytree(first.with_name("data"), tmp_path / "moved"), first / "model"
    run = tmp_path / "run"
    if start == "copy":
        model = shutil.copytree(model, tmp_path / "copy")
    if start == "run with no record":
        (model := shutil.copytree(first, tmp_path / "old") / "model").joinpath(seen.NAME).unlink()
    flags = (
        [*FIXED, "--weights", model / "model.safetensors"] if start == "weights file" else [*SMALL, "--model", model]
    )
    assert train_here(*flags, "--data", data, "--epochs", 0.2, "--output", run) == 0
    assert "Classes: across, down, plain" in capsys.readouterr().out
    assert val_of(run) == val_of(first) and len(val_of(run)) == 6
    assert all(str(first.parents[1]) not in (run / name).read_text() for name in ("report.html", "summary.json"))
    if start == "copy":  # The run's splits outlive the weights that decided them.
        assert train_here("--resume", "--output", run, "--epochs", 0.4, "--workers", 0) == 0
        shutil.rmtree(model)
        found = answer(capsys, "evaluate", run)
        assert (found["images"], found["top1"]) == (6, summary(run)["accuracy"]) and val_of(run) == val_of(first)


def test_a_run_with_no_record_knows_its_images_in_data_that_has_grown(first, tmp_path):
    run, data = shutil.copytree(first, tmp_path / "old"), shutil.copytree(first.with_name("data"), tmp_path / "data")
    (run / "model" / seen.NAME).unlink()
    (run / "config.yaml").write_text(f"data: {data}")
    make_folder(data / "train", {"a new class": 30})
    found, recorded = seen.of_weights(run / "model", None, pytest.fail), seen.recorded(first / "model")
    assert sorted(found.tolist()) == sorted(recorded.tolist())


def test_a_runs_checkpoint_has_seen_what_its_model_has(first):
    assert np.array_equal(seen.recorded(max(first.glob("checkpoints/step-*"))), seen.recorded(first / "model"))


def test_evaluate_leaves_out_what_the_model_was_trained_on(first, tmp_path, capsys):
    model, data = shutil.copytree(first / "model", tmp_path / "copy"), first.with_name("data")
    assert command("evaluate", model, "--data", data, "--json") == 0
    printed = capsys.readouterr()
    assert "left out 54 of 60 images" in printed.err
    assert [json.loads(printed.out)[key] for key in ("images", "top1")] == [6, summary(first)["accuracy"]]
    files = sorted(data.glob("train/*/*"))
    trained = next(file for at, file in enumerate(files) if at not in val_of(first))
    (tmp_path / "few" / "plain").mkdir(parents=True)
    shutil.copy(trained, tmp_path / "few" / "plain" / "renamed.png")
    assert "--split all" in refusal(capsys, "evaluate", first, "--data", tmp_path / "few")
    assert answer(capsys, "evaluate", first, "--data", tmp_path / "few", "--split", "all")["images"] == 1


def test_a_skipped_image_is_named_from_its_datas_folder(tmp_path):
    data = write_shapes(tmp_path / "data", [("train", 4), ("val", 1)])
    (data / "val" / "down" / "0.png").write_text("no image")
    assert train_here(*FIXED, "--epochs", 1, "--data", data, "--skip-corrupt", "--output", tmp_path / "run") == 0
    assert summary(tmp_path / "run")["skipped_file_names"] == ["val/down/0.png"]


def test_a_models_name_holds_no_home_folder_or_secret(first):
    names = {
        "/home/me/net": "net",
        "../../me/net": "net",
        str(first / "model"): "run/model",
        "timm/resnet18": "timm/resnet18",
    }
    names["https://me:secret@example.org/net/?token=secret"] = "https://example.org/net/"
    assert {name: model_name(name) for name in names} == names


def kelvin(folder, count):
    """Three classes that differ only in temperature, so that scaling each image alone would make them alike."""
    for number, name in enumerate(("cold", "hot", "mild")):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            noise = np.random.default_rng([count, number, index]).uniform(0, 5, (12, 12))
            Image.fromarray((noise + (273, 308, 290)[number]).astype("f4")).save(folder / name / f"{index}.tif")
    return folder


def test_the_range_of_deep_images_goes_with_the_model_and_its_onnx_file(tmp_path, capsys):
    run, other = tmp_path / "run", kelvin(tmp_path / "other", 2)
    assert train_here(*FIXED, "--epochs", 8, "--no-crop", "--data", kelvin(tmp_path / "data", 20), "--output", run) == 0
    assert command("export", run / "model", "--onnx") == 0
    onnx = shutil.copy(run / "model" / "model.onnx", tmp_path)
    assert metadata(onnx)["pixel_range"] == pytest.approx([273, 313], abs=0.1)
    for model in (run, onnx):
        assert answer(capsys, "evaluate", model, "--data", other)["top1"] == 1
        for name in ("cold", "hot"):  # One image says nothing of the range.
            assert answer(capsys, "predict", model, other / name / "0.tif")["images"][0]["top"][0]["label"] == name
    Image.fromarray(np.asarray(Image.open(other / "hot" / "0.tif")) - 273).save(tmp_path / "celsius.tif")
    assert command("predict", run, tmp_path / "celsius.tif") == 0
    assert "units of its training images" in capsys.readouterr().err


def test_stored_files_with_a_range_open(tmp_path, capsys):
    """The ONNX file's logits are the mean shade, from 0 to 1, and its negative."""
    assert zoo.create_model(STORED, scratch=True).pretrained_cfg["pixel_range"] == (273, 313)
    assert seen.recorded(STORED)["trained"].sum() == 5
    Image.fromarray(np.full((4, 4), 281, "f4")).save(tmp_path / "a.tif")
    top = answer(capsys, "predict", STORED / "model.onnx", tmp_path / "a.tif")["images"][0]["top"][0]
    assert top["probability"] == pytest.approx(1 / (1 + np.exp(-0.4)), abs=1e-4)
