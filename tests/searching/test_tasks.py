"""`zoo.search` on data, losses and metrics of one's own."""

import os
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import router
import zoo
from tests.ranks import run_cases
from tests.searching.planted import ROUTES, Term, batch
from tests.searching.test_search import toy
from tests.training.jobs import SPACE, before_step, rows, weights
from zoo.cli import main
from zoo.searching import ESTIMATORS
from zoo.tasks import TASKS
from zoo.tasks.datasets import Datasets

BRIEF = {"epochs": 1, "finetune_epochs": 1, "batch_size": 16, "device": "cpu", "quiet": True}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = router.Choice([Term(0, function) for function in range(3)])
        self.column, self.scale = router.Value([2, 3]), nn.Linear(1, 1)
        for parameter in self.parameters():  # All routes start as one function.
            nn.init.zeros_(parameter)

    def forward(self, x, shift=0):
        return self.first(x) + self.scale(x[:, self.column(), None]) + shift


def samples(count, seed=0):
    """The targets are the absolute value of input 0, plus input 3."""
    x = batch(ROUTES[0], torch.Generator().manual_seed(seed), count)[0]
    return TensorDataset(x, (1.6 * x[:, 0].abs() + x[:, 3])[:, None])


def closeness(outputs, targets):
    return -(outputs - targets).abs().mean()


def regress(folder, data=None, **settings):
    data = (samples(320), samples(33, 1), samples(41, 2)) if data is None else data
    settings = BRIEF | {"loss": F.mse_loss, "lr": 0.1, "arch_every": 1, "target_macs": 1} | settings
    return zoo.search(Regressor(), data, output=folder, **settings)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_regression_is_searched_scored_by_its_metric_and_opened_again(estimator, tmp_path):
    result = regress(tmp_path, metric=closeness, estimator=estimator, epochs=6, finetune_epochs=2)
    found, (x, y) = result.summary, samples(41, 2).tensors
    assert found["path"] == [1, 1]
    assert (found["metric"], found["accuracy"], found["eval_images"]) == ("closeness", None, 41)
    assert -0.1 < found["score"] == pytest.approx(closeness(result.model(x), y).item(), abs=1e-6)
    assert rows(tmp_path)[-1]["val_metric"] == pytest.approx(found["val_score"], rel=1e-4)
    assert "closeness" in (tmp_path / "report.html").read_text()
    torch.testing.assert_close(zoo.create_model(tmp_path / "model", model=Regressor()).eval()(x), result.model(x))


def test_callbacks_get_every_step_and_validation_and_the_commands_refuse_the_run(tmp_path, capsys):
    heard = []
    result = regress(tmp_path, callbacks=[lambda metrics, model: heard.append((metrics, model))])
    steps = [metrics["step"] for metrics, _ in heard if "loss" in metrics]
    assert steps == list(range(1, result.summary["steps"] + 1))
    assert heard[-1][1] is result.model and heard[-1][0]["val_loss"] == -result.summary["val_score"]
    assert result.summary["metric"] == "negative loss"
    assert main(["evaluate", str(tmp_path)]) == 2 and "own" in capsys.readouterr().err


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(6), y


def test_a_run_on_a_data_set_with_random_transforms_resumes_byte_for_byte(tmp_path, monkeypatch):
    run = partial(regress, data=Noisy(*samples(200).tensors), resume=True)
    run(tmp_path / "whole")
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        before_step(5, lambda: os.kill(os.getpid(), signal.SIGTERM), patches.setattr)
        run(tmp_path / "stopped")
    with pytest.raises(zoo.InputError, match="the data has changed"):
        run(tmp_path / "stopped", data=samples(190))
    assert run(tmp_path / "stopped", workers=1).summary["resumed_from_step"] >= 5
    assert weights(tmp_path / "stopped") == weights(tmp_path / "whole")


class Watched(TensorDataset):
    def __getitem__(self, index):
        self.read.add(index)
        return super().__getitem__(index)


def test_a_loader_gives_its_batch_size_its_collation_and_only_its_samples(tmp_path):
    def collate(pairs):
        x, y = map(torch.stack, zip(*pairs, strict=True))
        return {"x": x, "shift": torch.ones_like(y), "labels": y}

    data = Watched(*samples(200).tensors)
    data.read = set()
    loader = DataLoader(data, 10, sampler=SubsetRandomSampler(range(100)), collate_fn=collate)
    found = regress(tmp_path, loader, batch_size=None, accumulate=2).summary
    assert data.read == set(range(100))
    assert (found["steps"], found["eval_images"]) == (16, 10)  # 80 samples train, in batches of 10, for two epochs.


class Stream(IterableDataset):
    def __iter__(self):
        return ((x, torch.zeros(1), y) for x, y in zip(*samples(60).tensors, strict=True))


def test_an_iterable_data_set_with_several_inputs_is_read_once(tmp_path):
    assert regress(tmp_path, {"train": Stream(), "val": Stream()}).summary["eval_images"] == 60


def pictures(*label_shape):
    labels = torch.randint(3, (80, *label_shape), generator=torch.Generator().manual_seed(0))
    return TensorDataset((labels if label_shape else labels[:, None, None].expand(-1, 8, 8))[:, None].float(), labels)


def test_labels_for_each_pixel_get_cross_entropy_and_pixel_accuracy(tmp_path):
    model, data = nn.Sequential(router.Choice([nn.Conv2d(1, 3, 1), nn.Conv2d(1, 3, 3, padding=1)])), pictures(8, 8)
    data.tensors[1][:, 0] = -100
    result = zoo.search(model, (data, data), output=tmp_path, target_macs=1, **BRIEF)
    right = result.model(data.tensors[0]).argmax(1) == data.tensors[1]
    assert 0 < result.summary["accuracy"] == pytest.approx(right[:, 1:].float().mean().item())


def test_the_zoos_space_takes_a_data_set_of_images(tmp_path):
    result = zoo.search(SPACE, pictures(), output=tmp_path, latency_table="macs", **BRIEF)
    assert zoo.create_model(tmp_path / "model").num_classes == 3 and result.summary["own_data"]


def test_an_image_folder_takes_a_loss_and_a_metric(shapes, tmp_path):
    def always_first(outputs, targets):
        return F.cross_entropy(outputs, 0 * targets)

    def first(outputs, _):
        return (outputs.argmax(1) == 0).float().mean().item()

    settings = BRIEF | {"lr": 0.5, "workers": 0, "finetune_epochs": 3}
    found = zoo.search(toy(), shapes, loss=always_first, metric=first, output=tmp_path, **settings).summary
    assert (found["score"], found["accuracy"]) == pytest.approx((1, 1 / 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": [1, 2]}, "data must be"),
        ({"data": {"train": samples(9), "valid": samples(9)}}, "data must be"),
        ({"data": samples(2)}, "too few"),
        ({"data": (samples(40), samples(0))}, "the val data: it has no samples"),
        ({"data": TensorDataset(torch.zeros(40, 6))}, r"must be \(inputs, target\)"),
        ({"data": TensorDataset(torch.zeros(40, 2), torch.zeros(40, 1))}, "cannot take the data's inputs"),
        ({"data": DataLoader(samples(40), sampler=WeightedRandomSampler([1] * 40, 40))}, "sampler"),
        ({"loss": None}, "For another task, give loss="),
        ({"loss": partial(F.mse_loss, reduction="none")}, "the batch's mean"),
        ({"metric": "accuracy"}, "metric must be a function"),
        ({"mixup": 0.2}, "mixup is for images"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(zoo.InputError, match=message):
        regress(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


class Arrays(Datasets):
    """A new task: a dict of two tensors, under a loss of its own."""

    @staticmethod
    def takes(data):
        return (isinstance(data, dict) and "x" in data) or getattr(data, "name", "") == "Noisy"

    @staticmethod
    def defaults(source):
        return {"epochs": 0.5}

    @staticmethod
    def open(source, *more):
        return Datasets.open(Noisy(source["x"], source["y"]), *more)

    def loss(self, outputs, targets):
        return super().loss(outputs, targets) + 1000


def test_a_new_task_takes_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(zoo.tasks, "TASKS", [Arrays, *TASKS])
    regress(tmp_path, dict(zip("xy", samples(80).tensors, strict=True)), epochs=None)
    assert [row["loss"] > 1000 for row in rows(tmp_path)] == [True] * 6


def regress_on_a_rank(folder):
    result = regress(folder, metric=closeness, epochs=3, optimizer="sgd", lr=0.05)
    return result.summary, result.model.state_dict()


def test_two_ranks_end_with_the_model_and_the_score_of_one(tmp_path):
    alone, state = regress_on_a_rank(tmp_path / "one")
    for found, own in run_cases({"two": partial(regress_on_a_rank, tmp_path / "two")})["two"]:
        assert (found["world_size"], found["path"], found["eval_images"]) == (2, alone["path"], 41)
        assert found["score"] == pytest.approx(alone["score"], abs=1e-4)
        torch.testing.assert_close(own, state, atol=1e-4, rtol=0)
