"""Stored samples of pruning and of space files still open. Never write one again: add one for a new version."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import zoo
from tests.training.jobs import rows, summary, train_here
from zoo.models.macs import count_macs
from zoo.models.space import CANDIDATES, open_space

TESTS = Path(__file__).parent
X = torch.linspace(-1, 1, 2 * 12 * 12).mul(50).sin().view(2, 1, 12, 12)


def assert_gives(model, logits):
    torch.testing.assert_close(model.eval()(X), torch.tensor(logits), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("phase", ["whole", "search", "finetune"])
def test_a_pruning_run_of_release_0_1_0_resumes_from_each_phase_and_ends_as_well(phase, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(TESTS / "stored_pruning_v1", tmp_path / "stored"))
    run, before, then = folder / phase, rows(folder / phase), summary(folder / "finished")
    assert before[-1]["phase"] == phase
    if phase != "finetune":  # A transformer's ONNX file takes seconds, and one shows that it is written.
        monkeypatch.setattr("zoo.job.finish._write_onnx", lambda *_: None)
    assert train_here("--resume", "--workers", 0, "--output", run) == 0
    found = summary(run)
    assert found["resumed_from_step"] == len(before) and rows(run)[: len(before)] == before
    assert [row["phase"] for row in rows(run)] == [row["phase"] for row in rows(folder / "finished")]
    assert found["predicted_macs"] <= found["target_macs"] == then["target_macs"]
    assert count_macs(zoo.create_model(run / "model"), (1, 12, 12)) / 1e6 == pytest.approx(found["predicted_macs"])
    assert found["accuracy"] > then["accuracy"] - 0.05
    assert phase != "finetune" or (found["path"] == then["path"] and (run / "model/model.onnx").exists())


def test_a_supernet_for_pruning_of_version_2_keeps_its_weights_and_what_its_search_learnt():
    folder = TESTS / "stored_pruning_v2"
    entry, expected = (json.loads((folder / name).read_text()) for name in ("config.json", "expected.json"))
    assert entry["elastic"]["version"] == 2 and entry["elastic"]["search"]["merit_offsets"]
    supernet = zoo.create_model(folder)
    assert [supernet.best_route(budget) for budget in expected["budgets"]] == expected["routes"]
    assert_gives(supernet.subnet(expected["routes"][1]), expected["logits"])


def test_a_space_of_version_2_opens_as_a_file_and_inside_a_saved_supernet(monkeypatch):
    folder = TESTS / "stored_space_v2"
    monkeypatch.setitem(CANDIDATES, "plain", lambda inputs, outputs, stride: nn.Conv2d(inputs, outputs, 3, stride, 1))
    space, supernet = open_space(folder / "space.yaml"), zoo.create_model(folder)
    assert supernet.space == space and (space.widths, space.candidates) == ((8,), ("plain",))
    assert [*supernet.labels().values()] == [["k3e2", "plain"], ["k3e2", "plain", "zero"]]
    assert_gives(supernet.subnet([1, 0]), json.loads((folder / "logits.json").read_text()))
