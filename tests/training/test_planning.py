"""A planner chooses the model and the settings once, and a resumed run follows its plan."""

import json
import os
import signal

import pytest

import zoo
from zoo.job import building, planning

from .jobs import SMALL, SPACE, before_step, rows, summary, train_here


class Planner:
    def __init__(self, model):
        self.model, self.plans = model, 0

    def applies(self, job):
        return True

    def plan(self, job):
        self.plans += 1
        settings = {"epochs": 1, "finetune_epochs": 0.5, "optimizer": "sgd", "batch_size": 5, "latency_table": "macs"}
        return {"model": self.model, "settings": settings, "summary": {"outline": f"{len(job.data.classes)} classes"}}

    def build(self, job):
        return zoo.create_model(**job.plan["model"], **job.context.task.model_options())


@pytest.mark.parametrize(
    ("model", "phases"),
    [({"name": "sd_resnet20"}, {"train"}), ({"name": "proxyless", "space": SPACE}, {"warmup", "search", "finetune"})],
)
def test_a_plan_is_made_once_and_fills_only_what_the_user_left_open(model, phases, shapes, tmp_path, monkeypatch):
    planner = Planner(model)
    for module in (planning, building):
        monkeypatch.setattr(module, "PLANNERS", {"test": planner})
    flags = [*SMALL, "--data", shapes, "--resume", "--output", tmp_path]
    with monkeypatch.context() as patches:
        before_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM), patches.setattr)
        assert train_here(*flags) == 143
    assert train_here(*flags) == 0
    assert planner.plans == 1 and json.loads((tmp_path / "plan.json").read_text())["model"] == model
    assert {row["phase"] for row in rows(tmp_path)} == phases and summary(tmp_path)["outline"] == "3 classes"
    config = (tmp_path / "config.yaml").read_text()
    assert "optimizer: sgd\n" in config and "batch_size: 12\n" in config
