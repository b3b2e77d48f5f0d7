"""A run that an earlier format version stored opens whole. Never write one again: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest

import zoo
from tests.stored_own import own_model
from tests.training.jobs import rows, summary, train_here
from zoo.cli import main
from zoo.runs import checkpoints
from zoo.runs.summary import cost

STORED = Path(__file__).with_name("stored_v1")
SHARED = STORED.with_name("stored_shared_v1")
FINISHED = STORED / "finished"


def losses(run):
    return [row["loss"] for row in rows(run)]


@pytest.mark.parametrize("stored", [STORED, SHARED], ids=["separate candidates", "shared weights"])
def test_a_stopped_run_resumes_and_ends_as_well_as_it_did(stored, tmp_path):
    run, finished = shutil.copytree(stored / "stopped", tmp_path / "run"), stored / "finished"
    assert train_here("--resume", "--device", "cpu", "--output", run) == 0
    before = rows(stored / "stopped")
    assert 0 < summary(run)["resumed_from_step"] == len(before) and rows(run)[: len(before)] == before
    assert losses(run) == pytest.approx(losses(finished), abs=0.05)  # It draws other routes now.
    assert cost(summary(run), "predicted") <= cost(summary(run), "target")
    supernet = zoo.create_model(finished / "supernet")
    assert list(supernet.best_route(supernet.budget).values()) == summary(finished)["path"]


@pytest.mark.parametrize(
    "name",
    ["stored_searches_v1/own", "stored_searches_v1/reinforce", "stored_searches_v1/evolution", "stored_v2/stopped"],
)
def test_a_search_that_was_stopped_midway_keeps_what_it_had_learnt_and_finishes(name, tmp_path):
    run = shutil.copytree(STORED.parent / name, tmp_path / "run")
    before, learner = rows(run), checkpoints.load_newest(run, pytest.fail)["learner"]
    searcher = learner.get("architect", learner)
    assert searcher["steps_taken"] == sum(row["phase"] != "warmup" for row in before) > 0
    assert searcher["learnt"].get("comparisons") or any(map(any, searcher["learnt"]["merits"].values()))
    model = own_model() if name.endswith("own") else None
    found = zoo.search(model, resume=True, output=run, device="cpu", workers=0, quiet=True).summary
    assert found["resumed_from_step"] == len(before) and rows(run)[: len(before)] == before
    assert rows(run)[len(before)]["phase"] == before[-1]["phase"] and not found["skipped_steps"]
    assert 0 < cost(found, "predicted") <= cost(found, "target")


def test_its_config_and_table_start_the_same_run(tmp_path):
    files = ["--config", FINISHED / "config.yaml", "--latency-table", FINISHED / "latency.json"]
    assert train_here(*files, "--device", "cpu", "--output", tmp_path) == 0
    assert [(row["phase"], row["lr"]) for row in rows(tmp_path)] == [
        (row["phase"], row["lr"]) for row in rows(FINISHED)
    ]
    assert summary(tmp_path)["predicted_ms"] <= summary(tmp_path)["target_ms"] == summary(FINISHED)["target_ms"]


def test_its_models_and_front_open_and_take_more_exports(tmp_path, capsys):
    run = shutil.copytree(FINISHED, tmp_path / "run")
    assert main(["evaluate", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["top1"] == pytest.approx(summary(run)["accuracy"], abs=2e-3)
    assert [*zoo.create_model(run / "supernet").best_route(summary(run)["target_ms"]).values()] == summary(run)["path"]
    assert main(["export", str(run), "--target-ms", "1000"]) == 0
    before, after = (json.loads((folder / "front.json").read_text())["exports"] for folder in (FINISHED, run))
    assert after[:-1] == before
    assert len(after) == 2
