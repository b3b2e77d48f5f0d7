"""What the strategies that learn the logits share: a warm-up, then architecture steps between the weight steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.models.searchable import Searchable
from zoo.nas.strategy import Strategy
from zoo.runs.metrics import Row
from zoo.settings import Settings, fill
from zoo.training.context import Context
from zoo.training.optimizing import GuardedOptimizer
from zoo.training.phase import Phase, PhaseRunner, steps_in
from zoo.training.trainer import ArchitectureStep, ModelRunner, PhaseTrainer

ARCH_EVERY = 5  # As in the paper.
_SNAPSHOTS = 100  # Of the probabilities, in one search's metrics.
_FEW_UPDATES = 40  # With fewer, noise decides most choices.


def is_snapshot(left: int, updates: int) -> bool:
    """Whether the metrics get the probabilities after this update, which `left` more follow."""
    return left % -(-updates // _SNAPSHOTS) == 0


class Architect(ABC):
    """Takes architecture steps. A subclass estimates the logits' gradient; by default the paper's Adam follows it."""

    def __init__(self, context: Context, model: Searchable, phase: Phase, runner: ModelRunner) -> None:
        self._context, self._model, self._runner, self._choices = context, model, runner, model.choices()
        self._updates = phase.steps // context.settings.arch_every
        self._sharpening = self._updates // 2  # The last ones.
        self._optimizer = self._make_optimizer([choice.logits for choice in self._choices.values()])

    def _make_optimizer(self, logits: list[Tensor], scaled: bool = False) -> GuardedOptimizer:
        adam = torch.optim.Adam(logits, self._context.settings.arch_lr, betas=(0.0, 0.999), fused=True)
        return GuardedOptimizer(adam, self._context.world.device, scaled)

    @abstractmethod
    def _estimate(self, images: Tensor, labels: Tensor) -> Row:
        """Sets the logits' gradients, the same on all ranks."""

    def step(self, step: int, images: Tensor, labels: Tensor) -> Row:
        row = self._estimate(images, labels) | {"arch_skipped": self._optimizer.step()}
        left = self._updates - 1 - step // self._context.settings.arch_every
        self._after_update(left)
        if is_snapshot(left, self._updates):
            row["probabilities"] = self._model.probabilities()
        return row

    def _after_update(self, left: int) -> None:
        self._sharpen(left)

    @torch.no_grad()
    def _sharpen(self, left: int) -> float:
        """Scales the logits up over the last updates, while the latency loss can still answer. Returns the factor.

        Left soft, choices meet the budget only on average: six candidates at 0.1 each lose to a zero at 0.4, and the
        likeliest network is then far cheaper than the one that the search has been steering.
        """
        total = self._context.settings.sharpen
        if left >= self._sharpening or total is None or total == 1:
            return 1.0
        factor = total ** (1 / self._sharpening)
        for choice in self._choices.values():
            if choice.logits.requires_grad:
                choice.logits.sub_(choice.logits.max()).mul_(factor)
        return factor

    def state_dict(self) -> dict[str, Any]:
        return {"stepper": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["stepper"])

    def close(self) -> None:  # noqa: B027
        """Called as the phase ends."""


@dataclass(frozen=True)
class LearnedChoices(Strategy):
    """Uniform routes for `--warmup-epochs`, and then steps of `architect`. `sharpen` is the default under a budget."""

    architect: Callable[[Context, Searchable, Phase, ModelRunner], ArchitectureStep]
    sharpen: float = 1.0

    def _updates(self, settings: Settings, per_epoch: int) -> int:
        return self.phases(settings, per_epoch)[1].steps // settings.arch_every

    def with_defaults(self, settings: Settings, per_epoch: int) -> Settings:
        sharpen = self.sharpen if settings.latency_loss in (None, "budget") else 1.0
        settings = fill(settings, warmup_epochs=settings.epochs / 4, sharpen=sharpen, arch_every=ARCH_EVERY)
        # A logit moves by about its rate in each update, so noise alone moves it by about 1 in the whole search.
        return fill(settings, arch_lr=float(f"{min(0.3, max(1, self._updates(settings, per_epoch)) ** -0.5):.2g}"))

    def phases(self, settings: Settings, per_epoch: int) -> list[Phase]:
        steps, warmup = steps_in(settings.epochs, per_epoch), steps_in(settings.warmup_epochs, per_epoch)
        return [Phase("warmup", warmup, settings.lr), Phase("search", steps - warmup, settings.search_lr)]

    def runner(
        self, context: Context, model: Searchable, phase: Phase, start: int, saved: dict[str, Any] | None
    ) -> PhaseRunner:
        architect = partial(self.architect, context, model, phase) if phase.name == "search" else None
        return PhaseTrainer(context, model, phase, start, saved, architect)

    def warnings(self, settings: Settings, per_epoch: int) -> list[str]:
        if (updates := self._updates(settings, per_epoch)) >= _FEW_UPDATES:
            return []
        return [
            f"the architecture gets {updates} updates, too few to tell its candidates apart. "
            f"For {_FEW_UPDATES} or more, raise --epochs, or lower --batch-size or --arch-every."
        ]
