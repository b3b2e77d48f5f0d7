"""The trainer as a client of `zoo.Searcher`: the closures that it gives it, and the metrics that it reads from it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.costs.budget import shown
from zoo.runs.metrics import Row
from zoo.searching import ESTIMATORS, Searcher
from zoo.settings import Settings
from zoo.supernets import Output, Supernet
from zoo.tasks import Score
from zoo.tasks.base import HITS, LOSS, METRIC, count_of
from zoo.training.context import Context, call
from zoo.training.optimizing import GuardedOptimizer
from zoo.training.phase import Phase, PhaseRunner
from zoo.training.scoring import recalibrate, recalibration_batches, score
from zoo.training.trainer import ModelRunner

_SNAPSHOTS = 100  # Of the probabilities, in one search's metrics.
_COST_EXPONENT = 0.1  # In the paper's reward.
# Both sets of images are held in memory, since every network needs them.
RECALIBRATION_IMAGES = 512
FITNESS_IMAGES = 4096
_TIE_BREAK = 1e-6  # The loss's weight beside a score.


def estimator_options(settings: Settings) -> dict[str, Any]:
    """Those of the flags that the estimator takes."""
    kind = ESTIMATORS[settings.estimator]
    paper = settings.latency_loss != "budget" or kind.measures == "reward"
    options = {"lr": settings.arch_lr, "paper": paper, "population": settings.population}
    return {name: value for name, value in options.items() if name in inspect.signature(kind).parameters}


def _searcher(context: Context, supernet: Supernet, steps: int) -> Searcher:
    settings = context.settings
    prior = ESTIMATORS[settings.estimator].uses_prior if settings.prior is None else settings.prior
    assert supernet.budget is not None
    return Searcher(
        supernet,
        supernet.cost_table,
        supernet.budget,
        steps,
        estimator=settings.estimator,
        seed=settings.seed,
        prior=supernet.sizes() if prior else False,
        start=getattr(supernet, "start_merits", None),
        warmup=0,  # That is a phase of its own.
        sharpen=settings.sharpen,
        latency_weight=settings.latency_weight,
        group=context.world.group,
        **estimator_options(settings),
    )


def _snapshot(searcher: Searcher) -> Row:
    if (searcher.steps - searcher.steps_taken) % -(-searcher.steps // _SNAPSHOTS):
        return {}
    return {"probabilities": [p for row in searcher.probabilities().values() for p in row]}


class Architect:
    """Takes an architecture step on each held-out batch, between the weight steps."""

    def __init__(
        self, context: Context, supernet: Supernet, phase: Phase, runner: ModelRunner, weights: GuardedOptimizer
    ) -> None:
        self._context, self._supernet, self._runner, self._weights = context, supernet, runner, weights
        self.searcher = _searcher(context, supernet, phase.steps // context.settings.arch_every)
        self.state_dict, self.load_state_dict = self.searcher.state_dict, self.searcher.load_state_dict

    def _mean(self, function: Callable[[Any, Any, int], Tensor], inputs: Any, targets: Any) -> Tensor:
        """Over the batch. BatchNorm uses the batch's own statistics, so no route needs recalibrating."""
        with self._context.autocast():
            parts = self._context.micro_batches(inputs, targets)
            values = [weight * function(call(self._supernet, x).logits, y, count_of(x)) for x, y, weight in parts]
        return torch.stack(values).sum()

    def _loss(self, inputs: Any, targets: Any) -> Tensor:
        return self._mean(lambda outputs, y, _: self._context.task.loss(outputs, y), inputs, targets)

    def _gradient(self, inputs: Any, targets: Any) -> Tensor:
        if not torch.is_grad_enabled():  # The options of a `Value` are told apart by their losses alone.
            return self._loss(inputs, targets)
        supernet = self._supernet

        def loss_of(output: Output, y: Any) -> Tensor:
            loss = self._context.task.loss(output.logits, y)
            return loss if supernet.latency_loss == "budget" else supernet.total_loss(loss, output)

        loss = self._runner.accumulate(inputs, targets, loss_of, self._weights, hold_route=False)["loss"]
        self._weights.unscale(gate.logits for gate in supernet.gates().values() if gate.learns)  # type: ignore[misc]
        return loss

    def _merit(self, outputs: Any, targets: Any, count: int) -> Tensor:
        """The task's metric, or else its accuracy, or else minus its loss."""
        sums = self._context.task.empty_sums(self._context.world.device)
        self._context.task.add_sums(sums, outputs, targets, count)
        fallback = torch.where(sums[HITS].isnan(), -sums[LOSS], sums[HITS])
        return torch.where(sums[METRIC].isnan(), fallback, sums[METRIC]) / count

    def _reward(self, inputs: Any, targets: Any) -> Tensor:
        """Minus the paper's: `accuracy * (target / latency) ** 0.1`."""
        searcher = self.searcher
        cost = max(searcher.costs(searcher.route), 1e-3 * searcher.budget)  # The user's own modules may cost nothing.
        merit, factor = self._mean(self._merit, inputs, targets), (searcher.budget / cost) ** _COST_EXPONENT
        return -torch.where(merit > 0, merit * factor, merit / factor)

    def step(self, inputs: Any, targets: Any) -> Row:
        measures = ESTIMATORS[self.searcher.estimator].measures
        closure = {"loss": self._loss, "gradient": self._gradient, "reward": self._reward}[measures]
        loss = self.searcher.step(partial(closure, inputs, targets))
        figure = {"reward": -loss} if measures == "reward" else {"arch_loss": loss}
        return figure | {"arch_skipped": math.isnan(loss)} | _snapshot(self.searcher)


class Selection(PhaseRunner):
    """Scores networks of a supernet that has finished training: each is extracted, recalibrated and evaluated."""

    model: Supernet

    def __init__(self, context: Context, model: Supernet, phase: Phase, saved: dict[str, Any] | None) -> None:
        self._context, self.model = context, model
        self.searcher = _searcher(context, model, phase.steps)
        if saved:
            self.searcher.load_state_dict(saved)
        indices = np.random.default_rng(context.seed_for("fitness")).permutation(context.data.arch.indices)
        self._split = replace(context.data.arch, indices=np.sort(indices[:FITNESS_IMAGES]))
        self._batches: list[list[Any]] = []
        self._scores: dict[tuple[int, ...], Score] = {}

    def fetch(self, step: int) -> None:
        if not self._batches:
            recalibration = list(recalibration_batches(self._context, RECALIBRATION_IMAGES))
            self._batches = [recalibration, list(self._context.scoring(self._split))]

    def _score(self, route: dict[str, int]) -> Score:
        if (key := tuple(route[name] for name in self.model.gates())) not in self._scores:
            context, network = self._context, self._context.placed(self.model.subnet(route))
            context.reseed("evolve", key)
            recalibrate(context, network, self._batches[0])
            self._scores[key] = score(context, network, self._split, self._batches[1])
        return self._scores[key]

    def _unfitness(self) -> float:
        found = self._score(self.searcher.route)
        return _TIE_BREAK * found.loss - found.merit

    def step(self, step: int) -> Row:
        if math.isnan(self.searcher.step(self._unfitness)):
            return {"loss": math.nan, "arch_skipped": True}
        best, table = self._score(route := self.searcher.best()), self.searcher.costs
        figures = {"loss": best.loss, "arch_accuracy": best.accuracy, "expected_cost": shown(table(route), table.unit)}
        return figures | _snapshot(self.searcher)

    def state_dict(self) -> dict[str, Any]:
        return self.searcher.state_dict()

    def close(self) -> None:
        self._batches = []
