"""Evolutionary search over a supernet that was trained on uniform routes. Each rank scores its share."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from zoo.data import Batch
from zoo.models.searchable import Searchable
from zoo.nas.strategy import Strategy
from zoo.runs.metrics import Row
from zoo.settings import Settings
from zoo.training.context import Context
from zoo.training.phase import Phase, PhaseRunner, steps_in
from zoo.training.scoring import Score, recalibrate_locally, recalibration_batches, score_sums
from zoo.training.trainer import PhaseTrainer

Path = tuple[int, ...]
# Both sets of images are held in memory, since every network needs them.
RECALIBRATION_IMAGES = 512
FITNESS_IMAGES = 4096
_TRIES = 50  # For each new network, before concluding that the budget holds no more.


def within_budget(model: Searchable, path: Sequence[int], budget: float, generator: random.Random) -> Path:
    """Swaps random candidates for cheaper ones until the path fits."""
    costs, picks = model.costs(), list(path)
    while model.cost_of(picks) > budget:
        cheaper = [(at, pick) for at, row in enumerate(costs) for pick, cost in enumerate(row) if cost < row[picks[at]]]
        at, picks[at] = generator.choice(cheaper)
    return tuple(picks)


class Evolution(PhaseRunner):
    """Breeds networks, a generation in each step. It leaves the best one found as the likeliest path."""

    model: Searchable

    def __init__(self, context: Context, model: Searchable, saved: dict[str, Any] | None) -> None:
        self._context, self.model = context, model
        self._scores = {tuple(path): Score(*score) for path, score in saved["scores"]} if saved else {}
        assert context.data.arch is not None
        indices = np.random.default_rng(context.seed_for("fitness")).permutation(context.data.arch.indices)
        self._split = replace(context.data.arch, indices=np.sort(indices[:FITNESS_IMAGES]))
        self._batches: tuple[list[Batch], list[Batch]] | None = None

    def fetch(self, step: int) -> None:
        if self._batches is None:
            recalibration = list(recalibration_batches(self._context, RECALIBRATION_IMAGES, unsharded=True))
            self._batches = recalibration, list(self._context.scoring(self._split, unsharded=True))

    def _ranked(self) -> list[Path]:
        def fitness(path: Path) -> tuple[float, float]:
            score = self._scores[path]
            return -score.merit, math.inf if math.isnan(score.loss) else score.loss

        return sorted(self._scores, key=fitness)[: max(2, self._context.settings.population // 4)]

    def _propose(self, generator: random.Random) -> list[Path]:
        assert self.model.target_ms is not None
        parents, options = self._ranked(), [len(row) for row in self.model.costs()]
        wanted, children = self._context.settings.population, dict[Path, None]()
        for _ in range(_TRIES * wanted):
            if not parents:
                picks = [generator.randrange(count) for count in options]
            elif generator.random() < 0.5:
                picks = [generator.choice(pair) for pair in zip(*generator.choices(parents, k=2), strict=True)]
            else:
                picks = list(generator.choice(parents))
                for at in generator.sample(range(len(picks)), max(1, len(picks) // 5)):
                    picks[at] = generator.randrange(options[at])
            child = within_budget(self.model, picks, self.model.target_ms, generator)
            if child not in self._scores:
                children[child] = None
            if len(children) == wanted:
                break
        return list(children)

    def _score(self, path: Path) -> Score:
        assert self._batches is not None
        context, network = self._context, self.model.subnet(path)
        context.reseed("evolve", path, same_on_all_ranks=True)
        recalibrate_locally(context, network, self._batches[0], context.settings.accumulate * context.world.size)
        return Score.of(score_sums(context, network, self._batches[1]), self._split)

    def step(self, step: int) -> Row:
        world = self._context.world
        paths = self._propose(random.Random(self._context.seed_for("evolve", step)))
        with world.raise_on_all_ranks():
            mine = {path: self._score(path) for path in paths[world.rank :: world.size]}
        scores = {path: score for share in world.gather(mine) for path, score in share.items()}
        self._scores |= {path: scores[path] for path in paths}
        ranked = self._ranked()
        self._set_logits(ranked)
        best = self._scores[ranked[0]]
        figures = {"loss": best.loss, "arch_accuracy": best.accuracy, "expected_cost": self.model.cost_of(ranked[0])}
        return figures | {"probabilities": self.model.probabilities()}

    @torch.no_grad()
    def _set_logits(self, ranked: list[Path]) -> None:
        """Each network votes with half the weight of the one before, so the best wins every choice."""
        for at, choice in enumerate(self.model.choices().values()):
            votes = torch.full((choice.num_branches,), 0.01, dtype=torch.float64)
            for place, path in enumerate(ranked[:16]):
                votes[path[at]] += 0.5**place
            choice.logits.copy_(votes.log())

    def state_dict(self) -> dict[str, Any]:
        return {"scores": [[list(path), list(score)] for path, score in self._scores.items()]}

    def close(self) -> None:
        self._batches = None


class Evolutionary(Strategy):
    """Uniform routes for all of `--epochs`, and then `--generations` of evolution."""

    def phases(self, settings: Settings, per_epoch: int) -> list[Phase]:
        return [
            Phase("warmup", steps_in(settings.epochs, per_epoch), settings.lr),
            Phase("evolve", settings.generations),
        ]

    def runner(
        self, context: Context, model: Searchable, phase: Phase, start: int, saved: dict[str, Any] | None
    ) -> PhaseRunner:
        return PhaseTrainer(context, model, phase, start, saved) if phase.lr else Evolution(context, model, saved)
