"""`zoo train` on a trained model with a budget, and `--teacher`."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import zoo
from tests.training.jobs import SMALL, Jobs, before_step, rows, summary, train_here, weights, write_shapes
from zoo.cli import main
from zoo.data import load_data
from zoo.models.macs import count_macs
from zoo.tasks.teacher import Teacher, distillation_loss, with_lessons

SHORT = [*SMALL, "--epochs", 2, "--finetune-epochs", 1, "--arch-every", 2]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with `shapes`, and `model`: a small ResNet that has been trained on them."""
    folder = tmp_path_factory.mktemp("elastic")
    flags = ["--model", "timm/test_resnet", "--epochs", 3, "--data", write_shapes(folder / "shapes")]
    assert train_here(*SMALL, *flags, "--output", folder / "first") == 0
    shutil.copytree(folder / "first" / "model", folder / "model")
    return folder


@pytest.fixture(scope="module")
def cut(place):
    """The flags of a run on two ranks, and its folder."""
    cheapest, costliest = zoo.make_elastic(zoo.create_model(place / "model")).cost_range()
    flags = [
        *SHORT,
        "--model",
        place / "model",
        "--data",
        place / "shapes",
        "--target-macs",
        (cheapest + costliest) / 2,
    ]
    jobs = Jobs(place)
    try:
        jobs.run(*flags, "--output", place / "cut")
    finally:
        jobs.kill_all()
    return flags, place / "cut"


def test_a_trained_model_ends_as_a_smaller_plain_one_within_its_budget(place, cut):
    (flags, run), whole = cut, zoo.create_model(place / "model")
    assert list(dict.fromkeys(row["phase"] for row in rows(run))) == ["whole", "search", "finetune"]
    model, figures = zoo.create_model(run / "model"), summary(run)
    assert type(model) is type(whole) and not hasattr(model, "router")
    assert count_macs(model, (1, 12, 12)) / 1e6 == pytest.approx(figures["predicted_macs"])
    assert figures["predicted_macs"] <= flags[-1] < count_macs(whole, (1, 12, 12)) / 1e6
    assert 0 < figures["whole_val_accuracy"] <= 1
    assert "whole" in (run / "report.html").read_text()


def test_a_run_that_is_stopped_in_each_phase_resumes_to_the_same_bytes(cut, jobs):
    (flags, run), stopped_in = cut, []
    for steps in (3, 5, 6):
        stop = partial(before_step, steps, _stop)
        jobs.run(*flags, "--resume", "--output", "run", patch=stop, code=128 + signal.SIGTERM)
        stopped_in.append(rows(jobs.folder / "run")[-1]["phase"])
    jobs.run("--resume", "--output", "run", "--device", "cpu")
    assert stopped_in == ["whole", "search", "finetune"] and summary(jobs.folder / "run")["resumed_from_step"] >= 14
    assert weights(jobs.folder / "run") == weights(run)


def _stop():
    os.kill(os.getpid(), signal.SIGTERM)


def test_the_whole_model_teaches_the_fine_tuning_alone(cut, tmp_path):
    for name, more in (("taught", []), ("alone", ["--distill", 0])):
        assert train_here(*cut[0], *more, "--output", tmp_path / name) == 0
    taught, alone = ([(row["phase"], row["loss"]) for row in rows(tmp_path / name)] for name in ("taught", "alone"))
    assert [a == b for a, b in zip(taught, alone, strict=True)] == [phase != "finetune" for phase, _ in taught]


def test_other_budgets_are_exported_and_the_supernet_is_searched_again(cut, tmp_path):
    run = shutil.copytree(cut[1], tmp_path / "run")
    assert main(["export", str(run), "--device", "cpu"]) == 0
    exports = json.loads((run / "front.json").read_text())["exports"]
    assert len(exports) > 2 and exports[0]["predicted"] < summary(run)["predicted_macs"]
    assert exports[-1]["predicted"] == pytest.approx(zoo.create_model(run / "supernet").cost_range()[1])
    for export in exports:
        assert count_macs(zoo.create_model(run / export["folder"]), (1, 12, 12)) / 1e6 <= export["target"]
    budget = exports[1]["target"]
    assert train_here(*SHORT, "--model", run / "supernet", "--target-macs", budget, "--output", tmp_path / "again") == 0
    assert {row["phase"] for row in rows(tmp_path / "again")} == {"search", "finetune"}
    assert summary(tmp_path / "again")["predicted_macs"] <= budget


def test_measured_costs_are_stored_and_price_another_run(place, tmp_path, monkeypatch):
    # Only the run that measures may trim, by the clock. So its network takes just what its table predicts.
    monkeypatch.setattr("zoo.job.settling.steady_ms", lambda supernet, route, _: supernet.cost_table(route))
    flags = [*SHORT, "--model", place / "model", "--data", place / "shapes", "--estimator", "full"]
    assert train_here(*flags, "--runtime", "torch", "--output", tmp_path / "a") == 0
    assert summary(tmp_path / "a")["cost_unit"] == "ms" and summary(tmp_path / "a")["measured_checks_budget"]
    assert train_here(*flags, "--latency-table", tmp_path / "a" / "latency.json", "--output", tmp_path / "b") == 0
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target-macs", 1, "--scratch"], "Give --pretrained or --weights"),
        (["--target-macs", 1e-6], "below the cheapest network"),
        (["--space", "small"], "own blocks are its space"),
        (
            ["--latency-table", Path(__file__).parents[1] / "stored_v1/finished/latency.json"],
            "takes macs, or the latency.json",
        ),
        (["--target-macs", 1, "--warmup-epochs", 3], "more than --epochs"),
        (["--teacher", "nowhere"], "--teacher: "),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(place, tmp_path, capsys, flags, message):
    given = [*SHORT, "--model", place / "model", "--data", place / "shapes", *flags]
    assert train_here(*given, "--output", tmp_path / "run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def _always(answer, folder, classes):
    """A gated model of other channels, size and class order than the data's, which is sure of one class."""
    model = zoo.create_model("sd_resnet20", num_classes=len(classes), in_chans=3, image_size=16)
    nn.init.zeros_(model.get_classifier().weight)
    model.get_classifier().bias.data = 10.0 * torch.tensor([name == answer for name in classes])
    return zoo.save_model(model, folder, classes=classes)


def test_any_run_learns_its_teachers_answers_by_class_name_and_notices_another_teacher(place, jobs):
    teacher = _always("down", jobs.folder / "teacher", ["down", "round", "plain", "across"])
    flags = [*SMALL, "--model", "timm/test_resnet", "--data", place / "shapes", "--epochs", 2, "--accumulate", 2]
    jobs.run(*flags, "--teacher", "teacher", "--distill", 1, "--mixup", 0.2, "--lr", 0.02, "--output", "run")
    student = zoo.create_model(jobs.folder / "run" / "model")  # The last weights: validation prefers the untaught.
    student.load_state_dict(torch.load(max(jobs.folder.glob("run/checkpoints/*.pt")))["model"])
    assert student(torch.randn(9, 1, 12, 12)).argmax(1).tolist() == [1] * 9
    _always("plain", teacher, ["down", "round", "plain", "across"])
    assert "Its teacher was" in jobs.run("--resume", "--output", "run", "--epochs", 3, "--device", "cpu", code=2)
    _always("down", teacher, ["down", "round", "plain"])
    assert "lacks: 'across'" in jobs.run(*flags, "--teacher", teacher, "--output", "other", code=2)


def test_a_teacher_sees_its_own_scale_and_the_loss_is_hintons(place):
    data, model = load_data(str(place / "shapes")), zoo.create_model(place / "model").eval()
    model.pretrained_cfg |= {"mean": (0.1,), "std": (0.7,)}
    pixels = torch.rand(4, 1, 12, 12)

    def scaled(mean, std):
        return (pixels - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)

    taught = Teacher(model, data, [2, 0, 1])(scaled(data.mean, data.std))
    torch.testing.assert_close(taught, model(scaled((0.1,), (0.7,)))[:, [2, 0, 1]])
    logits, labels = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    p, q = (taught / 2).softmax(1), (logits / 2).softmax(1)
    expected = 0.7 * nn.functional.cross_entropy(logits, labels) + 0.3 * 4 * (p * (p / q).log()).sum(1).mean()
    torch.testing.assert_close(distillation_loss(logits, with_lessons(labels, taught), 0.3, 0.0), expected)
