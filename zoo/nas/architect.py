"""Architecture steps: by the binary gates' gradient, or by REINFORCE."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from zoo.models.searchable import Output, Searchable
from zoo.nas.natural import NaturalGradient
from zoo.nas.steering import Steering
from zoo.training.context import Context
from zoo.training.optimizing import Stepper
from zoo.training.plan import Phase
from zoo.training.wrapped import Wrapped

SAMPLES = 10  # Networks in one REINFORCE update.
_COST_EXPONENT = 0.1
_BASELINE_DECAY = 0.99
_SNAPSHOTS = 100  # Of the probabilities, in one search's metrics.


def probabilities(model: Searchable) -> Tensor:
    """Every choice's, end to end."""
    return torch.cat([choice.logits.detach().softmax(0) for choice in model.choices().values()])


def reinforce_gradient(logits: Tensor, drawn: Sequence[int], advantages: Tensor) -> Tensor:
    """Of minus the mean of advantage times log-probability."""
    ways = torch.tensor(drawn).to(logits.device, non_blocking=True)
    chosen = ways[:, None] == torch.arange(len(logits), device=logits.device)
    return (advantages[:, None] * (logits.softmax(0) - chosen.to(logits.dtype))).mean(0)


class Architect:
    def __init__(self, context: Context, model: Searchable, wrapped: Wrapped, phase: Phase) -> None:
        settings, device = context.settings, context.world.device
        self._context, self._model, self._wrapped, self._choices = context, model, wrapped, model.choices()
        logits = [choice.logits for choice in self._choices.values()]
        self._steering: Steering | None = None
        optimizer: torch.optim.Optimizer
        if settings.estimator != "reinforce" and model.latency_loss == "budget":
            optimizer, self._steering = NaturalGradient(logits, settings.arch_lr), Steering(model)
        else:  # The paper's.
            optimizer = torch.optim.Adam(logits, settings.arch_lr, betas=(0.0, 0.999), fused=True)
        fp16 = context.amp_dtype == torch.float16 and settings.estimator != "reinforce"
        self._stepper = Stepper(optimizer, device, fp16)
        self._baseline: Tensor | None = None
        self._updates = phase.steps // settings.arch_every
        self._sharpening = self._updates // 2  # The last ones.

    def step(self, step: int, images: Tensor, labels: Tensor) -> dict[str, Any]:
        settings = self._context.settings
        if settings.estimator == "reinforce":
            row = {"reward": self._reinforce(images, labels)}
        else:
            with self._model.router.phase("architecture", settings.estimator):
                # A route for each micro-batch only lowers the estimate's variance.
                metrics = self._wrapped.accumulate(images, labels, self._loss, self._stepper, hold_route=False)
            row = {"arch_loss": metrics["loss"]}
        row["arch_skipped"] = self._stepper.step()
        left = self._updates - 1 - step // settings.arch_every
        if left < self._sharpening and settings.sharpen > 1:
            self._sharpen(settings.sharpen ** (1 / self._sharpening), settle=left <= self._sharpening // 2)
        if self._steering is not None:
            # By degrees: at the budget a dear candidate is seldom drawn, and could not show what it is worth.
            progress = (self._updates - left) / (self._updates - self._sharpening)
            self._steering.pull(cast(NaturalGradient, self._stepper.optimizer).rate(), progress)
        if left % -(-self._updates // _SNAPSHOTS) == 0:
            row["probabilities"] = probabilities(self._model)
        return row

    @torch.no_grad()
    def _sharpen(self, factor: float, settle: bool) -> None:
        """Makes the choices decide while the latency loss can still answer.

        Left soft, they meet the budget only on average: six candidates at 0.1 each lose to a zero at 0.4, and the
        likeliest network is then far cheaper than the one that the search has been steering.
        """
        for choice in self._choices.values():
            if choice.logits.requires_grad:
                choice.logits.sub_(choice.logits.max()).mul_(factor)
        if self._steering is not None:
            self._steering.sharpened(factor, settle)

    def _loss(self, output: Output, labels: Tensor) -> Tensor:
        smoothing = self._context.settings.label_smoothing
        task = nn.functional.cross_entropy(output.logits, labels, label_smoothing=smoothing)
        if self._steering is not None:  # It takes the latency loss's step itself.
            output = output._replace(latency_loss=output.latency_loss.detach())
        return self._model.total_loss(task, output)

    @torch.no_grad()
    def _reinforce(self, images: Tensor, labels: Tensor) -> Tensor:
        """Sets the logits' gradients from the global batch's accuracy, so they are the same on all ranks."""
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
        return mean

    def state_dict(self) -> dict[str, Any]:
        steering = self._steering and self._steering.state_dict()
        return {"stepper": self._stepper.state_dict(), "baseline": self._baseline, "steering": steering}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepper.load_state_dict(state["stepper"])
        if self._steering is not None:
            self._steering.load_state_dict(state["steering"])
        self._baseline = None if state["baseline"] is None else state["baseline"].to(self._context.world.device)
