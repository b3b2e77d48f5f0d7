"""One architecture step as an estimator sees it: ways to run the user's closure on routes of its choosing."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from router import Router
from router.handshake import several_ranks
from router.sync import collective_device
from router.torch_internals import copy_each
from zoo.errors import InputError
from zoo.searching.space import Route, Rows, SearchSpace, draw

Closure = Callable[[], Any]


@contextmanager
def statistics_kept(model: nn.Module) -> Iterator[None]:
    """Takes back what the block did to BatchNorm's running statistics: held-out data leaves no trace in the model."""
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    pairs = [(buffer.data, buffer.clone()) for norm in norms for buffer in norm.buffers(recurse=False)]
    try:
        yield
    finally:
        copy_each(pairs)


@contextmanager
def gradients_kept(model: nn.Module, routed: nn.Module) -> Iterator[None]:
    """Keeps the block's gradients from the weights around `routed`, whose own the architecture phase freezes.

    These get zeros instead: DDP waits for a gradient for each, and may be holding theirs in its buckets.
    """
    inside = set(routed.modules())
    around = (module for module in model.modules() if module not in inside)
    weights = {weight for module in around for weight in module.parameters(recurse=False) if weight.requires_grad}
    # FSDP adds to a shard's gradient without calling its hooks.
    aside = [(weight, weight.grad) for weight in weights if weight.grad is None or hasattr(weight.grad, "to_local")]
    hooks = [weight.register_hook(lambda grad: grad if grad is None else torch.zeros_like(grad)) for weight in weights]
    for weight, _ in aside:
        weight.grad = None
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for weight, grad in aside:
            weight.grad = grad


@dataclass
class Trial:
    """Runs the closure on one held-out batch. Results are means over the ranks, so all ranks get the same.

    `progress` goes from 0 to 1 after the warm-up, and `probabilities` are those that the model now draws routes by.
    """

    space: SearchSpace
    router: Router
    closure: Closure
    device: torch.device
    group: dist.ProcessGroup | None
    random: Random
    warming_up: bool
    progress: float
    sharpness: float
    probabilities: Rows
    route: Route | None = None  # The one that the closure is running on.

    def draw(self) -> Route:
        return draw(self.probabilities, self.random)

    def _call(self) -> Tensor:
        loss = self.closure()
        if isinstance(loss, int | float | np.number):
            return torch.tensor(float(loss), dtype=torch.float64).to(self.device, non_blocking=True)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"the closure must return one number, the loss of its batch, not {found}")
        return loss

    def _mean(self, tensors: Sequence[Tensor]) -> np.ndarray:
        """The step's collective, and its wait for the device."""
        flat = torch.cat([tensor.detach().reshape(-1).to(self.device, torch.float64) for tensor in tensors])
        if several_ranks(self.group):
            dist.all_reduce(flat := flat.to(collective_device(self.group, [flat])), group=self.group)
            flat /= dist.get_world_size(self.group)
        return np.array(flat.tolist())

    @torch.no_grad()
    def losses(self, routes: Sequence[Route]) -> np.ndarray:
        """Each route's loss under the same dropout. One that is not finite counts as the worst, unless all are."""
        others = self.router.sample()  # For the gates that are not searched.
        devices, losses = [self.device] * (self.device.type != "cpu"), list[Tensor]()
        for route in routes:
            self.route, rewinds = route, len(losses) < len(routes) - 1
            with torch.random.fork_rng(devices, rewinds, device_type=self.device.type):  # noqa: SIM117
                with self.router.replay(others | route):
                    losses.append(self._call())
        means = self._mean(losses)
        if not len(finite := means[np.isfinite(means)]):
            return np.full(len(means), math.nan)
        return np.where(np.isfinite(means), means, finite.max() + (np.ptp(finite) or abs(finite.max()) or 1))

    def gradient(self, route: Route, estimator: str = "full") -> tuple[float, Rows]:
        """The loss on `route`, and its gradient by the choices' logits. The router draws the gates that it omits."""
        self.route, logits = route, [choice.logits for choice in self.space.choices.values()]
        for each in logits:
            each.grad = None
        with torch.enable_grad(), self.router.replay(route, partial=True), self.router.phase("architecture", estimator):
            if (loss := self._call()).requires_grad:
                loss.backward()
            elif all(each.grad is None for each in logits):
                raise InputError(
                    "this estimator follows a gradient, and the closure's loss has none. Return a differentiable "
                    "loss, or use estimator='compare', 'reinforce' or 'evolution', which need only its value."
                )
        means = self._mean([loss, *(torch.zeros_like(each) if each.grad is None else each.grad for each in logits)])
        for each in logits:
            each.grad = None
        rows = np.split(means[1:], np.cumsum([len(each) for each in logits])[:-1])
        return float(means[0]), dict(zip(self.space.choices, rows, strict=True))
