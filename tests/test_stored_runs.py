"""A run that format version 1 stored opens whole. Never write one again: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest

import zoo
from tests.training.jobs import rows, summary, train_here
from zoo.cli import main

STORED = Path(__file__).with_name("stored_v1")
SHARED = STORED.with_name("stored_shared_v1")
FINISHED = STORED / "finished"


def losses(run):
    return [row["loss"] for row in rows(run)]


@pytest.mark.parametrize("stored", [STORED, SHARED], ids=["separate candidates", "shared weights"])
def test_a_stopped_run_resumes_to_the_end_that_it_had(stored, tmp_path):
    run, finished = shutil.copytree(stored / "stopped", tmp_path / "run"), stored / "finished"
    assert train_here("--resume", "--device", "cpu", "--output", run) == 0
    assert 0 < summary(run)["resumed_from_step"] == len(rows(stored / "stopped"))
    assert losses(run) == pytest.approx(losses(finished), abs=2e-3)
    assert summary(run)["path"] == summary(finished)["path"]
    supernet = zoo.create_model(finished / "supernet")
    assert supernet.likeliest_path(supernet.target_ms) == summary(run)["path"]


def test_its_config_and_table_start_the_same_run(tmp_path):
    files = ["--config", FINISHED / "config.yaml", "--latency-table", FINISHED / "latency.json"]
    assert train_here(*files, "--device", "cpu", "--output", tmp_path) == 0
    assert losses(tmp_path) == pytest.approx(losses(FINISHED), abs=2e-3)
    assert summary(tmp_path)["predicted_ms"] == summary(FINISHED)["predicted_ms"]


def test_its_models_and_front_open_and_take_more_exports(tmp_path, capsys):
    run = shutil.copytree(FINISHED, tmp_path / "run")
    assert main(["evaluate", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["top1"] == pytest.approx(summary(run)["accuracy"], abs=2e-3)
    assert zoo.create_model(run / "supernet").likeliest_path(summary(run)["target_ms"]) == summary(run)["path"]
    assert main(["export", str(run), "--target-ms", "1000"]) == 0
    before, after = (json.loads((folder / "front.json").read_text())["exports"] for folder in (FINISHED, run))
    assert after[:-1] == before
    assert len(after) == 2
