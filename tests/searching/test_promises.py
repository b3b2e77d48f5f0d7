"""What a search says and delivers around its budget."""

import json
import re

import pytest
import torch
from torch import nn

import router
import zoo
from tests.searching.test_search import SPACE, STEER, budget_at, stripes
from tests.training.jobs import SEARCH, SMALL, rows, summary, train_here
from zoo.cli import main
from zoo.costs import Setup
from zoo.job import finish
from zoo.supernets import Supernet, pricing


@pytest.mark.parametrize("estimator", ["compare", "full"])
def test_one_search_serves_budgets_above_its_own(estimator, shapes, tmp_path, capsys):
    flags = ["--data", shapes, "--epochs", 6, "--estimator", estimator, "--output", tmp_path]
    assert train_here(*STEER, *flags, "--target-macs", budget_at(0.1)) == 0
    supernet = zoo.create_model(tmp_path / "supernet")
    assert list(supernet.best_route(budget_at(0.1)).values()) == summary(tmp_path)["path"]
    costs = [supernet.cost_table(supernet.best_route(budget_at(share))) / 1e6 for share in (0.1, 0.3, 1)]
    assert costs[0] < costs[1] <= costs[2]
    capsys.readouterr()
    assert main(["export", str(tmp_path), "--target-macs", str(budget_at(0.1)), "1000"]) == 0
    low, high = capsys.readouterr().out.splitlines()[1:3]
    assert "buys nothing" not in low
    assert f"a budget above {costs[2]:.4g} MMACs buys nothing more" in high


def test_the_advice_fine_tunes_the_cheapest_export_that_is_as_good_as_any(shapes, tmp_path, capsys):
    flags = ["--data", shapes, "--epochs", 0.5, "--estimator", "compare", "--output", tmp_path]
    assert train_here(*STEER, *flags, "--target-macs", budget_at(0.5)) == 0
    command = ["export", str(tmp_path), "--target-macs", *(str(budget_at(share)) for share in (0.05, 0.4, 0.9))]
    assert main(command) == 0
    front = json.loads((tmp_path / "front.json").read_text())
    for accuracies, advised in [((0.1, 0.9, 0.901), 1), ((0.1, 0.2, 0.9), 2)]:
        for export, accuracy in zip(front["exports"], accuracies, strict=True):
            export["val_accuracy"] = accuracy
        (tmp_path / "front.json").write_text(json.dumps(front))
        capsys.readouterr()
        assert main(command) == 0
        printed = capsys.readouterr().out
        assert printed.endswith(f"--model {tmp_path / front['exports'][advised]['folder']}\n")
        assert ("buys no accuracy" in printed) == (advised == 1)


@pytest.mark.parametrize("estimator", ["compare", "full"])
def test_a_budget_above_the_costliest_network_ends_near_that_one(estimator, shapes, tmp_path, capsys):
    flags = ["--data", shapes, "--epochs", 6, "--estimator", estimator, "--output", tmp_path]
    assert train_here(*STEER, *flags, "--target-macs", 1e6) == 0
    assert summary(tmp_path)["predicted_macs"] > budget_at(0.6)
    assert "Raise the budget" not in capsys.readouterr().err


class Features(nn.Module):
    """Stripes down and across, in an order of its own. A `blind` one has lost one direction."""

    def __init__(self, order, blind=False):
        super().__init__()
        self.order, self.blind = order, blind

    def forward(self, x):
        found = stripes(x) * torch.tensor([1.0, not self.blind])
        return nn.functional.linear(found, torch.eye(6)[:, 2 * self.order : 2 * self.order + 2])


def test_measured_losses_overrule_both_the_price_and_the_prior(shapes, tmp_path):
    """The cheapest candidate and the largest are both blind, and no two share a feature."""
    choice = router.Choice([Features(0, blind=True), Features(1), Features(2, blind=True)], [1, 2, 4])
    model = nn.Sequential(choice, nn.BatchNorm1d(6), nn.Linear(6, 3))
    settings = {"epochs": 10, "finetune_epochs": 0, "arch_every": 1, "lr": 0.05, "batch_size": 12, "workers": 0}
    assert zoo.search(model, shapes, output=tmp_path, target_ms=5, crop=False, **settings).summary["path"] == [1]


@pytest.mark.parametrize(
    ("flags", "estimator", "shares"),
    [
        ([], "compare", True),
        (["--arch-lr", 0.1], "full", False),
        (["--no-share-weights"], "compare", False),
        (["--estimator", "two-path", "--share-weights"], "two-path", True),
    ],
)
def test_by_default_a_search_compares_shared_weights(flags, estimator, shares, shapes, tmp_path):
    assert train_here(*SEARCH, "--finetune-epochs", 0.1, *flags, "--data", shapes, "--output", tmp_path) == 0
    assert f"estimator: {estimator}\n" in (tmp_path / "config.yaml").read_text()
    assert any("shared" in key for key in zoo.create_model(tmp_path / "supernet").state_dict()) == shares
    rates = [row["lr"] for row in rows(tmp_path) if row["phase"] == "search"]
    assert (rates[-1] == max(rates)) == (estimator == "compare")


@pytest.fixture(scope="module")
def table():
    supernet = zoo.create_model("proxyless", num_classes=3, in_chans=1, space=SPACE, image_size=12)
    supernet.price(Setup(), seconds=0)
    return supernet.cost_table.to_dict()


def search_with(table, shapes, folder, *flags):
    folder.mkdir()
    (folder / "table.json").write_text(json.dumps(table))
    flags = ["--space", SPACE, "--latency-table", folder / "table.json", "--epochs", 1, "--finetune-epochs", 0, *flags]
    return train_here(*SMALL, *flags, "--data", shapes, "--output", folder / "run")


def test_an_overrun_is_told_and_its_advice_meets_the_budget(table, shapes, tmp_path, monkeypatch, capsys):
    supernet = zoo.create_model("proxyless", num_classes=3, in_chans=1, space=SPACE, image_size=12, latency_table=table)
    budget = supernet.cost_range()[1]

    def slower(supernet, *_):
        return pricing.Timing(1.3 * supernet.cost_table(supernet.best_route(supernet.budget)), "slowly", True)

    monkeypatch.setattr(finish, "timed", slower)
    assert search_with(table, shapes, tmp_path / "first", "--target-ms", budget) == 0
    advice = re.search(r"\d+% over its budget.*--target-ms ([\d.]+\d)", capsys.readouterr().err)
    assert search_with(table, shapes, tmp_path / "second", "--target-ms", advice[1]) == 0
    assert summary(tmp_path / "second" / "run")["measured_ms"] <= 1.01 * budget


def test_this_machines_time_is_no_check_of_another_ones_table(table, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pricing, "measure_modules", lambda *_, **__: [1e3])
    assert search_with(table | {"hardware": {"cpu": "A phone"}}, shapes, tmp_path / "phone") == 0
    printed = capsys.readouterr()
    assert "only for reference" in printed.out
    assert "over its budget" not in printed.err
    assert not summary(tmp_path / "phone" / "run")["measured_checks_budget"]


def test_a_search_is_priced_and_checked_in_onnx_runtime(table, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(Supernet.price.__kwdefaults__, "seconds", 0)
    flags = ["--space", SPACE, "--runtime", "onnxruntime", "--epochs", 1, "--finetune-epochs", 0]
    assert train_here(*SMALL, *flags, "--data", shapes, "--output", tmp_path / "run") == 0
    assert json.loads((tmp_path / "run" / "latency.json").read_text())["setup"]["runtime"] == "onnxruntime"
    assert summary(tmp_path / "run")["measured_with"].startswith("onnxruntime")
    assert summary(tmp_path / "run")["measured_checks_budget"]
    assert search_with(table, shapes, tmp_path / "torch", "--runtime", "onnxruntime") == 2
    assert "measured in torch" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "warned"), [(12, True), (16, False)])
def test_a_model_that_runs_far_below_its_size_is_told(size, warned, shapes, tmp_path, capsys):
    zoo.save_model(zoo.create_model("proxyless_fashion"), tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--image-size", size, "--epochs", 0.1, "--data", shapes]
    assert train_here(*SMALL, *flags, "--output", tmp_path / "run") == 0
    assert ("was trained at 28 px" in capsys.readouterr().err) == warned
