"""`--minutes` sets a run's length."""

import torch

import zoo
from tests.outlines.test_default_search import flags
from tests.training.jobs import rows, summary, train_here
from zoo.job import minutes


def test_minutes_set_the_length_once_and_the_run_keeps_it(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(minutes, "_seconds_left", lambda job: job.settings.minutes * 60)
    monkeypatch.setattr(minutes, "_step_seconds", lambda *_: 0.5)
    given = ["--data", shapes, "--target-macs", 0.05, "--batch-size", 16, "--workers", 0, "--output", tmp_path]
    assert train_here(*given, "--minutes", 1) == 0
    assert 80 < (steps := summary(tmp_path)["steps"]) <= 120
    monkeypatch.setattr(minutes, "_step_seconds", None)
    assert train_here("--resume", "--output", tmp_path) == 0
    assert summary(tmp_path)["steps"] == steps


def test_minutes_leave_time_for_a_larger_network_than_the_outline(shapes, tmp_path, monkeypatch):
    def seconds(_, model):
        """A million MACs of a plain network take a second, and the search no time."""
        return 0 if hasattr(model, "router") else zoo.price(model, torch.zeros(1, 1, 12, 12)).range()[1] / 1e6

    monkeypatch.setattr(minutes, "_seconds_left", lambda _: 20)
    monkeypatch.setattr(minutes, "_step_seconds", seconds)
    supernet = zoo.create_model("convnet_supernet", False, 3, 1, layout="c16p c32p max", image_size=12)
    supernet.start_search(trained=False)
    largest = {gate: row.index(max(row)) for gate, row in supernet.sizes().items()}
    monkeypatch.setattr("zoo.job.phases.settle_route", lambda _: (largest, None))
    given = flags(data=shapes, target_macs=9, minutes=1, batch_size=16, workers=0, output=tmp_path / "run")
    assert train_here("--model", zoo.save_model(supernet, tmp_path / "supernet"), *given) == 0
    steps = {row["step"] for row in rows(tmp_path / "run") if row["phase"] == "finetune"}
    assert 15 < len(steps) * summary(tmp_path / "run")["predicted_macs"] <= 20


def test_minutes_time_real_steps_of_any_model(shapes, tmp_path, capsys):
    given = ["--data", shapes, "--workers", 0, "--batch-size", 45]
    network = zoo.create_model("convnet", False, 3, 1, layout="c8p max", image_size=12)
    given += ["--model", zoo.save_model(network, tmp_path / "network"), "--scratch"]
    assert train_here(*given, "--minutes", 5, "--output", tmp_path / "run") == 0
    assert (
        "To end within 5 minutes, it trains for 40 epochs" in capsys.readouterr().out
    )  # Four times the usual at most.
    assert train_here(*given, "--minutes", 0.01, "--output", tmp_path / "none") != 0
    assert "leaves no time to train" in capsys.readouterr().err
