"""Architecture steps by the binary gates' gradient."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.models.searchable import Output
from zoo.nas.architect import Architect
from zoo.nas.budget import BudgetController, NaturalGradient
from zoo.runs.metrics import Row
from zoo.training.optimizing import GuardedOptimizer


class GateGradient(Architect):
    """Backpropagates through the router's estimator that `--estimator` names."""

    _budget: BudgetController | None = None  # Under the paper's losses, Adam follows the whole gradient instead.

    def _make_optimizer(self, logits: list[Tensor], scaled: bool = False) -> GuardedOptimizer:
        scaled = self._context.amp_dtype == torch.float16
        if self._model.latency_loss != "budget":
            return super()._make_optimizer(logits, scaled)
        self._natural = NaturalGradient(logits, self._context.settings.arch_lr)
        self._budget = BudgetController(self._model)
        return GuardedOptimizer(self._natural, self._context.world.device, scaled)

    def _estimate(self, images: Tensor, labels: Tensor) -> Row:
        with self._model.router.phase("architecture", self._context.settings.estimator):
            # A route for each micro-batch only lowers the estimate's variance.
            metrics = self._runner.accumulate(images, labels, self._loss, self._optimizer, hold_route=False)
        return {"arch_loss": metrics["loss"]}

    def _loss(self, output: Output, labels: Tensor) -> Tensor:
        smoothing = self._context.settings.label_smoothing
        task = nn.functional.cross_entropy(output.logits, labels, label_smoothing=smoothing)
        if self._budget is not None:  # It takes the latency loss's step itself.
            output = output._replace(latency_loss=output.latency_loss.detach())
        return self._model.total_loss(task, output)

    def _after_update(self, left: int) -> None:
        factor = self._sharpen(left)
        if self._budget is not None:
            if factor > 1:
                self._budget.sharpened(factor, settle=left <= self._sharpening // 2)
            # By degrees: at the budget an expensive candidate is seldom drawn, and could not show what it is worth.
            self._budget.step(self._natural.rate(), (self._updates - left) / (self._updates - self._sharpening))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steering": self._budget and self._budget.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._budget is not None:
            self._budget.load_state_dict(state["steering"])

    def close(self) -> None:
        if self._budget is not None:
            self._model.cost_price = self._budget.price()
