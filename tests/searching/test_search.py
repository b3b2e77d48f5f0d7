"""Whole searches, small enough to take seconds."""

import functools
import json

import pytest
import torch
from torch import nn

import router
import zoo
from tests.ranks import run_cases
from tests.training.jobs import SMALL, rows, summary, train_here
from zoo.costs import Setup, measure_modules

ESTIMATORS = ["compare", "full", "two-path", "reinforce", "gumbel", "evolution", "random"]
SPACE = "{widths: [8], depths: [5], strides: [1], kernels: [3, 7], expansions: [2, 6], stem: 8, first: 8, head: 16}"
STEER = [*SMALL, "--space", SPACE, "--latency-table", "macs", "--finetune-epochs", 0, "--arch-every", 1]


def stripes(x):
    """How much neighbours differ, down and across. By operations that the ONNX writer knows, which saves seconds."""
    down = torch.tensor([[0.0, 1, 0], [0, -2, 0], [0, 1, 0]])
    return nn.functional.conv2d(x, 2 * torch.stack([down, down.T])[:, None]).relu().mean((2, 3))


class Stripes(nn.Module):
    """Left with one direction or none, two classes look alike."""

    def __init__(self, down, across):
        super().__init__()
        self.register_buffer("mask", torch.tensor([down, across], dtype=torch.float32))

    def forward(self, x):
        return stripes(x) * self.mask


class Viewed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


def toy(costs=(1, 1, 1, 1)):
    """Only candidate 2 can tell the three classes apart."""
    torch.manual_seed(0)
    choice = router.Choice([Stripes(0, 0), Stripes(1, 0), Stripes(1, 1), Stripes(0, 1)], costs)
    return nn.Sequential(choice, nn.BatchNorm1d(2), nn.Linear(2, 3))


def search_toy(data, folder, costs=(1, 1, 1, 1), **settings):
    settings = {"epochs": 14, "finetune_epochs": 4, "arch_every": 1, "lr": 0.05, "batch_size": 12} | settings
    return zoo.search(toy(costs), data, output=folder, image_size=12, workers=0, device="cpu", crop=False, **settings)


def search_on_a_rank(data, folder, estimator):
    seen = []
    hook = nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.append(module.logits.tolist()) if isinstance(module, router.Choice) else None
    )
    result = search_toy(data, folder, estimator=estimator, quiet=True)
    hook.remove()
    return result.summary, result.model[0].mask.tolist(), seen


@pytest.fixture(scope="module")
def toy_searches(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    return run_cases({name: functools.partial(search_on_a_rank, shapes, folder / name, name) for name in ESTIMATORS})


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_finds_the_only_candidate_that_can_solve_the_task(toy_searches, estimator):
    for found, mask, _ in toy_searches[estimator]:
        assert (found["path"], mask, found["world_size"]) == ([2], [1, 1], 2)
        assert found["accuracy"] == 1


@pytest.mark.parametrize("estimator", ESTIMATORS[:5])
def test_the_logits_are_identical_on_all_ranks_at_every_step(toy_searches, estimator):
    first, second = ([tuple(logits) for logits in seen] for *_, seen in toy_searches[estimator])
    assert list(dict.fromkeys(first)) == list(dict.fromkeys(second))
    assert len(set(first)) > 20


def test_a_budget_keeps_evolution_from_the_best_candidate(shapes, tmp_path):
    result = search_toy(shapes, tmp_path, (1, 2, 9, 3), estimator="evolution", target_ms=2.5)
    assert (result.summary["path"], result.summary["predicted_ms"]) == ([1], 2)


def test_choices_without_costs_are_timed_and_the_result_is_stored(shapes, tmp_path):
    result = search_toy(shapes, tmp_path, None, epochs=2, finetune_epochs=1)
    assert 0 < result.summary["predicted_ms"] <= result.summary["target_ms"]
    assert not any(isinstance(module, router.Choice) for module in result.model.modules())
    assert json.loads((result.folder / "summary.json").read_text()) == result.summary
    reopened, images = zoo.create_model(result.folder / "model", model=toy(None)).eval(), torch.randn(4, 1, 12, 12)
    torch.testing.assert_close(reopened(images), result.model(images))


def test_a_module_that_only_the_newer_exporter_knows_is_timed_in_onnx_runtime():
    class Differences(nn.Module):
        def forward(self, x):
            return x.diff(2)

    (ms,) = measure_modules([(Differences(), torch.zeros(1, 8))], Setup(runtime="onnxruntime"), seconds=0)
    assert ms > 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(Stripes(1, 1), nn.Linear(2, 3)), "nothing to search"),
        (toy()[:2], "logits"),
        (Viewed(router.Choice([nn.Conv2d(1, 3, 3)], [1])), "channels-last"),
    ],
)
def test_a_model_that_cannot_be_searched_is_refused(model, message, shapes, tmp_path):
    with pytest.raises(zoo.InputError, match=message):
        zoo.search(model, shapes, output=tmp_path / "run", batch_size=12)
    assert not (tmp_path / "run").exists()


@functools.cache
def budget_at(share):
    cheapest, dearest = zoo.create_model(
        "proxyless", num_classes=3, in_chans=1, space=SPACE, image_size=12
    ).cost_range()
    return cheapest + share * (dearest - cheapest)


@pytest.mark.parametrize("estimator", ESTIMATORS[:2])
@pytest.mark.parametrize("share", [0.15, 0.5, 0.8])
def test_the_default_loss_steers_the_expected_cost_to_the_budget(share, estimator, shapes, tmp_path):
    target, flags = budget_at(share), ["--data", shapes, "--output", tmp_path, "--estimator", estimator]
    assert train_here(*STEER, *flags, "--epochs", 7, "--target-macs", target) == 0
    found = summary(tmp_path)
    assert found["expected_macs"] == pytest.approx(target, rel=0.1)
    assert found["predicted_macs"] <= target


def test_a_saved_supernet_is_searched_again_for_another_budget(shapes, tmp_path):
    flags = ["--data", shapes, "--epochs", 6, "--estimator", "full", "--output"]
    assert train_here(*STEER, *flags, tmp_path / "low", "--target-macs", budget_at(0.15)) == 0
    again = [*SMALL, "--model", tmp_path / "low" / "supernet", "--finetune-epochs", 0, "--arch-every", 1]
    assert train_here(*again, *flags, tmp_path / "high", "--target-macs", budget_at(0.8)) == 0
    low, high = (
        [row["probabilities"] for row in rows(tmp_path / n) if "probabilities" in row] for n in ("low", "high")
    )
    assert min(low[-1]) < 1e-6 and min(high[0]) > 0.01  # Every candidate is drawn again.
    # One choice may end split, and is then rounded down: at most a fifth of the range.
    assert budget_at(0.6) < summary(tmp_path / "high")["predicted_macs"] <= budget_at(0.8)


def test_a_larger_latency_weight_finds_a_faster_network_and_a_collapse_is_told(shapes, tmp_path, capsys):
    found, warned = [], []
    for weight in (0, 10):
        flags = ["--latency-loss", "linear", "--latency-weight", weight, "--target-macs", budget_at(1), "--epochs", 4]
        assert train_here(*STEER, *flags, "--data", shapes, "--output", tmp_path / str(weight)) == 0
        found.append(summary(tmp_path / str(weight))["predicted_macs"])
        warned.append("has collapsed" in capsys.readouterr().err)
    assert found[1] < found[0] / 2
    assert warned == [False, True]


def test_the_architecture_waits_for_the_warm_up(shapes, tmp_path):
    flags = ["--estimator", "full", "--epochs", 2, "--warmup-epochs", 1]
    assert train_here(*STEER, *flags, "--data", shapes, "--output", tmp_path) == 0
    costs = {
        phase: {r["expected_cost"] for r in rows(tmp_path) if r["phase"] == phase} for phase in ("warmup", "search")
    }
    assert len(costs["warmup"]) == 1
    assert len(costs["search"]) > 3
