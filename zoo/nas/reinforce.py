"""Architecture steps by REINFORCE, with the ProxylessNAS paper's reward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.nas.architect import Architect
from zoo.runs.metrics import Row

SAMPLES = 10  # Networks in one REINFORCE update.
_COST_EXPONENT = 0.1
_BASELINE_DECAY = 0.99


def reinforce_gradient(logits: Tensor, drawn: Sequence[int], advantages: Tensor) -> Tensor:
    """Of minus the mean of advantage times log-probability."""
    picks = torch.tensor(drawn).to(logits.device, non_blocking=True)
    chosen = picks[:, None] == torch.arange(len(logits), device=logits.device)
    return (advantages[:, None] * (logits.softmax(0) - chosen.to(logits.dtype))).mean(0)


class Reinforce(Architect):
    """Rewards sampled networks by the global batch's accuracy and their cost, against a moving baseline."""

    _baseline: Tensor | None = None

    @torch.no_grad()
    def _estimate(self, images: Tensor, labels: Tensor) -> Row:
        context, model = self._context, self._model
        assert model.target_ms is not None
        paths, correct = [], torch.zeros(SAMPLES, device=images.device)
        for index in range(SAMPLES):
            route = model.router.sample()
            paths.append([route[name] for name in self._choices])
            with model.router.replay(route), context.autocast():
                for part, part_labels, _ in context.micro_batches(images, labels):
                    correct[index] += (model(part).logits.argmax(1) == part_labels).sum()
        # A path of the user's own modules may cost nothing.
        costs = [max(model.cost_of(path), 1e-3 * model.target_ms) for path in paths]
        factors = torch.tensor([(model.target_ms / cost) ** _COST_EXPONENT for cost in costs])
        accuracies = context.world.sum(correct) / context.settings.batch_size
        rewards = accuracies * factors.to(images.device, non_blocking=True)
        mean = rewards.mean()
        self._baseline = mean if self._baseline is None else self._baseline.lerp(mean, 1 - _BASELINE_DECAY)
        for choice, drawn in zip(self._choices.values(), zip(*paths, strict=True), strict=True):
            choice.logits.grad = reinforce_gradient(choice.logits, drawn, rewards - self._baseline)
        return {"reward": mean}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"baseline": self._baseline}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._baseline = None if state["baseline"] is None else state["baseline"].to(self._context.world.device)
