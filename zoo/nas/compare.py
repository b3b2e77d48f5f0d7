"""The search for short runs: it runs drawn networks on the same held-out images, and learns from their losses.

A gate's gradient only extrapolates from the drawn candidate to the others. Where they compute unrelated features, as at
a change of resolution, that says almost nothing, and the cheapest then wins on price. A measured loss has no such gap.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import InputError
from zoo.models.searchable import Searchable
from zoo.nas.architect import ARCH_EVERY, LearnedChoices, is_snapshot
from zoo.nas.merit import MAX_LOSSES, Comparison, measured_merits, prior_merits
from zoo.runs.metrics import Row
from zoo.settings import Settings, fill
from zoo.training.context import Context
from zoo.training.phase import Phase
from zoo.training.trainer import ModelRunner

ROUTES = 4  # Drawn for one comparison.
_ENOUGH = 60  # Comparisons. A search that would get fewer compares more often.
_RAMP = 0.25  # The share of the search in which the expected cost comes down to the budget.
_COMMIT = 0.5  # The share after which the best path within the budget gains a lead,
_LEAD = 6.0  # which grows to this, in logits.
_BISECTIONS = 50


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class Comparer:
    """Sets `logit = sharpness * merit - price * cost` after each comparison. All ranks compute the same."""

    def __init__(self, context: Context, model: Searchable, phase: Phase, _: ModelRunner) -> None:
        self._context, self._model, self._choices = context, model, model.choices()
        self._updates = phase.steps // context.settings.arch_every
        self._costs = [np.array(row) for row in model.costs()]
        self._prior = prior_merits(model.sizes())
        self._first = [
            choice.logits.tolist() for choice in self._choices.values()
        ]  # The user's, or an earlier search's.
        self._comparisons: list[Comparison] = []

    def _draw(self, explore: bool) -> list[tuple[int, ...]]:
        """Different paths. To `explore`, a repeated one gets the candidate that has been compared least instead."""
        paths: list[tuple[int, ...]] = []
        for _ in range(ROUTES):
            route = self._model.router.sample()
            path = [route[name] for name in self._choices]
            if explore and tuple(path) in paths:
                earlier = [*paths, *(path for comparison in self._comparisons for path, _ in comparison)]
                seen = Counter(pair for each in earlier for pair in enumerate(each))
                pairs = [
                    (at, pick) for at, row in enumerate(self._first) for pick, x in enumerate(row) if x > -math.inf
                ]
                at, pick = min(pairs, key=seen.__getitem__)
                path[at] = pick
            paths.append(tuple(path))
        return list(dict.fromkeys(paths))

    @torch.no_grad()
    def _compare(self, paths: list[tuple[int, ...]], images: Tensor, labels: Tensor) -> Comparison:
        """BatchNorm uses the batch's own statistics, so no path needs recalibrating."""
        context, router = self._context, self._model.router
        shared = router.sample()  # For the gates that are no choices, which are not what is compared.
        losses = torch.zeros(len(paths), device=images.device)
        for index, path in enumerate(paths):
            context.reseed("compare")  # The same dropout for all.
            with router.replay(shared | dict(zip(self._choices, path, strict=True))), context.autocast():
                for part, targets, weight in context.micro_batches(images, labels):
                    logits, smoothing = self._model(part).logits.float(), context.settings.label_smoothing
                    losses[index] += weight * nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        return list(zip(map(list, paths), (context.world.sum(losses) / context.world.size).tolist(), strict=True))

    def step(self, step: int, images: Tensor, labels: Tensor) -> Row:
        done = step // self._context.settings.arch_every + 1
        comparison = self._compare(self._draw(explore=done <= _COMMIT * self._updates), images, labels)
        loss = sum(loss for _, loss in comparison) / len(comparison)
        if math.isfinite(loss) and len(comparison) > 1:
            self._comparisons = [*self._comparisons, comparison][-MAX_LOSSES // ROUTES :]
        self._set_logits(done / self._updates)
        row: Row = {"arch_loss": loss, "arch_skipped": not math.isfinite(loss)}
        if is_snapshot(self._updates - done, self._updates):
            row["probabilities"] = self._model.probabilities()
        return row

    def _logits(self, merits: list[np.ndarray], price: float) -> list[np.ndarray]:
        rows = zip(self._choices.values(), self._first, merits, self._costs, strict=True)
        return [row - price * costs if c.logits.requires_grad else np.array(first) for c, first, row, costs in rows]

    def _expected(self, logits: list[np.ndarray]) -> float:
        return self._model.fixed_cost + sum(
            _softmax(row) @ costs for row, costs in zip(logits, self._costs, strict=True)
        )

    def _price(self, merits: list[np.ndarray], aim: float) -> float:
        """The Lagrange multiplier at which the expected cost is `aim`. 0 if that is not reached anyway."""
        cheapest, costliest = self._model.cost_range()
        if not self._model.latency_weight or cheapest == costliest or self._expected(self._logits(merits, 0)) <= aim:
            return 0.0
        low, high = (math.log(bound / (costliest - cheapest)) for bound in (1e-3, 1e5))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self._expected(self._logits(merits, math.exp(middle))) > aim else (low, middle)
            )
        return math.exp(high)

    @torch.no_grad()
    def _set_logits(self, progress: float) -> None:
        model, budget = self._model, self._model.target_ms
        assert budget is not None
        sharpness = self._context.settings.sharpen**progress
        measured = measured_merits(self._comparisons, [len(row) for row in self._costs])
        parts = zip(measured, self._prior, map(np.array, self._first), strict=True)
        merits = [(found + prior + first) * sharpness for found, prior, first in parts]
        if progress > _COMMIT:  # Near ties never part by sharpening, and the last steps should train what will be kept.
            best = model.best_path([torch.from_numpy(row) for row in merits], budget)
            for row, pick in zip(merits, best, strict=True):
                row[pick] += _LEAD * (progress - _COMMIT) / (1 - _COMMIT)
        # By degrees: at the budget an expensive candidate is seldom drawn, and could not show what it is worth.
        spare = max(0.0, self._expected([np.array(row) for row in self._first]) - budget)
        model.cost_price = self._price(merits, budget + spare * max(0.0, 1 - progress / _RAMP))
        for choice, row in zip(self._choices.values(), self._logits(merits, model.cost_price), strict=True):
            if choice.logits.requires_grad:
                choice.logits.copy_(torch.from_numpy(row - row.max()))

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first, "comparisons": self._comparisons, "price": self._model.cost_price}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first, self._comparisons, self._model.cost_price = state["first"], state["comparisons"], state["price"]

    def close(self) -> None:
        self._comparisons = []


class Compare(LearnedChoices):
    """A search that costs its network few steps: the rate falls only once, in the fine-tuning, which has all images."""

    shares_weights = True

    def __init__(self) -> None:
        super().__init__(Comparer)

    def with_defaults(self, settings: Settings, per_epoch: int) -> Settings:
        if settings.latency_loss not in (None, "budget"):
            raise InputError(f"--latency-loss {settings.latency_loss} needs a gradient: give --estimator full too")
        settings = fill(settings, warmup_epochs=settings.epochs / 10, sharpen=100.0)
        # It still gains as the rate falls, and a few hundred validation images would often pick an earlier epoch.
        settings = fill(settings, keep="best" if settings.patience else "last")
        steps = self.phases(settings, per_epoch)[1].steps
        settings = fill(settings, arch_every=max(1, min(ARCH_EVERY, steps // _ENOUGH)))
        return replace(super().with_defaults(settings, per_epoch), arch_lr=settings.arch_lr)

    def phases(self, settings: Settings, per_epoch: int) -> list[Phase]:
        warmup, search = super().phases(settings, per_epoch)
        return [replace(warmup, decays=False), replace(search, decays=not settings.finetune_epochs)]

    def finetuning(self, settings: Settings, per_epoch: int) -> Phase:
        return replace(super().finetuning(settings, per_epoch), all_images=True)

    def warnings(self, settings: Settings, per_epoch: int) -> list[str]:
        unused = ["--arch-lr has no effect: --estimator compare follows no gradient"] * (settings.arch_lr is not None)
        return super().warnings(settings, per_epoch) + unused
