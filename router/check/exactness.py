"""Trains a routed network for a few steps in each pattern, and compares every gradient with the reference's."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import router

from . import reference
from .reference import SURVIVAL, WIDTH, Pattern

STEPS = 6
_BUCKET_MB = 0.004  # So that even this network fills several.
PATTERNS = {
    "skips": Pattern(choices=False),
    "choices": Pattern(skips=False),
    "architecture steps": Pattern(phase="architecture"),
    "ranks that differ": Pattern(ranks_differ=True),
    "ranks that differ, with no gates": Pattern(skips=False, choices=False, ranks_differ=True),
    "ranks that differ, with a collective in backward": Pattern(ranks_differ=True, collective=True),
    "non-reentrant checkpointing": Pattern(checkpoint="non-reentrant", phase="both"),
    "reentrant checkpointing": Pattern(checkpoint="reentrant", phase="both"),
    "accumulation": Pattern(batches=3),
    "mixed precision": Pattern(autocast=True),
    "gradients sent in float16": Pattern(reduce_dtype=torch.float16),
    "SyncBatchNorm": Pattern(sync_batchnorm=True),
    "SyncBatchNorm, with ranks that differ": Pattern(sync_batchnorm=True, ranks_differ=True),
    "side streams": Pattern(side_stream=True),
    "stock DDP with static_graph": Pattern(stock=True),
    "stock DDP with checkpointing and accumulation": Pattern(stock=True, checkpoint="non-reentrant", batches=2),
}


def obstacle(pattern: Pattern, device: torch.device) -> str:
    """Why this job cannot try the pattern; empty if it can."""
    if (pattern.ranks_differ or pattern.sync_batchnorm) and dist.get_world_size() == 1:
        return "needs two ranks or more: start it with torchrun"
    if pattern.sync_batchnorm and device.type == "cpu":
        return "PyTorch has SyncBatchNorm only for GPUs"
    return "needs CUDA" if pattern.side_stream and device.type != "cuda" else ""


class _Gates(nn.Module):
    """The middle of the network, with a gate of each kind."""

    def __init__(self, layers: Any, pattern: Pattern) -> None:
        super().__init__()
        self.pattern = pattern
        if pattern.skips:
            self.skip = router.Skip(layers.skipped, SURVIVAL)
            self.gated, self.deep = layers.gated, layers.deep
            self.gate, self.depth = router.Gate(SURVIVAL, owns=[self.gated]), router.Value([0, 1, 2])
        if pattern.choices:
            self.choice = router.Choice(layers.candidates)

    def forward(self, x: Tensor) -> Tensor:
        if self.pattern.skips:
            x = self.skip(x)
            if scale := self.gate():
                x = x + scale * self.gated(x)
            for layer in self.deep[: self.depth()]:
                x = layer(x)
        return self.choice(x) if self.pattern.choices else x


class _Routed(nn.Module):
    """The reference's network, on `layers`, with gates in place of its `if`s."""

    def __init__(self, layers: nn.ModuleDict, pattern: Pattern, device: torch.device) -> None:
        super().__init__()
        self.pattern, self.gates = pattern, _Gates(layers, pattern)
        self.rest = nn.ModuleDict(
            {name: layers[name] for name in ("stem", "experts", "head", "side") if name in layers}
        )
        self.side = torch.cuda.Stream(device) if pattern.side_stream else None

    def forward(self, inputs: Tensor, turn: int) -> Tensor:
        x, kind = reference.before_gates(self.rest, self.pattern, inputs), self.pattern.checkpoint
        x = router.checkpoint(self.gates, x, reentrant=kind == "reentrant") if kind else self.gates(x)
        return reference.after_gates(self.rest, self.pattern, x, inputs, turn, self.side)


class _Trial:
    """A wrapped model and its reference, for one pattern."""

    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        self.pattern, self.device, self.rank = pattern, device, dist.get_rank()
        self.dtype = torch.float32 if pattern.autocast else torch.float64
        self.tolerance = 3e-2 if pattern.autocast or pattern.reduce_dtype else 1e-8
        torch.manual_seed(self.rank)  # Rank 0's weights and routes must reach the others.
        layers = reference.make_layers(pattern)
        self.model: Any = _Routed(layers, pattern, device).to(device, self.dtype)
        self.plain, self.logits = copy.deepcopy(layers), torch.zeros(3, dtype=self.dtype, device=device)
        self.ours: dict[str, Tensor] = dict(layers.named_parameters())
        self.theirs: list[Tensor] = list(self.plain.requires_grad_(pattern.phase != "architecture").parameters())
        if pattern.choices:
            self.ours["logits"] = self.model.gates.choice.logits
            self.theirs.append(self.logits.requires_grad_())
        self.has_gates = pattern.skips or pattern.choices
        if self.has_gates:
            router.attach(self.model)
        if pattern.stock:
            self.wrapped = nn.parallel.DistributedDataParallel(self.model, static_graph=True)
        else:
            self.wrapped = router.distribute(self.model, reduce_dtype=pattern.reduce_dtype, bucket_cap_mb=_BUCKET_MB)
        self.routes: list[dict[str, int]] = []

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=self.pattern.autocast)

    def _backward(self, step: int) -> list[tuple[dict[str, int], Tensor, int]]:
        """Runs the step's batches through the wrapper. Returns each one's route and arguments."""
        calls = []
        for number in range(1, self.pattern.batches + 1):
            x, turn = torch.randn(8, WIDTH, dtype=self.dtype).to(self.device), self.rank + step
            phase = self.model.router.phase(self.pattern.phase) if self.has_gates else nullcontext()
            with self.wrapped.no_sync() if number < self.pattern.batches else nullcontext():
                with phase, self._autocast():
                    y = self.wrapped(x, turn)
                y.to(self.dtype).square().mean().backward()
            calls.append((self.model.router.route if self.has_gates else {}, x, turn))
        return calls

    def step(self, step: int) -> str:
        """Takes one step. Returns the first mismatch, and does not raise it: the ranks must go on together."""
        with torch.no_grad():
            for ours, theirs in zip(self.ours.values(), self.theirs, strict=True):
                theirs.copy_(ours)
                ours.grad = theirs.grad = None
        calls = self._backward(step)
        found = [None if p.grad is None else p.grad.clone() for p in self.ours.values()]  # As an optimizer reads them.
        for route, x, turn in calls:
            with self._autocast():
                y = reference.forward(self.plain, self.logits, self.pattern, route, x, turn)
            y.to(self.dtype).square().mean().backward()
            self.routes.append(route)
        problems = map(self._mismatch, self.ours, found, reference.average(self.theirs))
        with torch.no_grad():
            for parameter, grad in zip(self.ours.values(), found, strict=True):
                if grad is not None:
                    parameter.sub_(grad, alpha=0.05)
        return next((f"step {step}: {problem}" for problem in problems if problem), "")

    def _mismatch(self, name: str, found: Tensor | None, expected: Tensor | None) -> str:
        if found is None or expected is None:
            return (
                "" if found is expected else f"{name} {'lacks its' if found is None else 'is idle but has a'} gradient"
            )
        gap, size = (found - expected).abs().max().item(), expected.abs().max().item()
        return (
            "" if gap <= self.tolerance * (size + 1e-4) else f"the gradient of {name} is off by {gap:.2g} in {size:.2g}"
        )

    def route_problem(self) -> str:
        """Collective."""
        picks = [0, *(pick for route in self.routes for pick in route.values())]
        dist.broadcast(first := torch.tensor(picks, device=self.device), 0)
        if first.tolist() != picks:
            return "the routes differ from rank 0's"
        is_stuck = self.has_gates and all(route == self.routes[0] for route in self.routes)
        return "every step took the same route" if is_stuck else ""


def mismatch(pattern: Pattern, device: torch.device) -> str:
    """Collective. The first thing that this rank finds wrong; empty if all is exact."""
    trial = _Trial(pattern, device)
    problems = [*map(trial.step, range(STEPS)), trial.route_problem()]
    try:
        router.verify(trial.wrapped)
    except router.OutOfStepError as error:
        problems.append(str(error))
    return next(filter(None, problems), "")


def backend_mismatch(device: torch.device) -> str:
    """Collective. Tries the all-reduce that the reference relies on."""
    size = dist.get_world_size()
    dist.all_reduce(total := torch.full((1024,), dist.get_rank() + 1.0, dtype=torch.float64, device=device))
    return "" if set(total.tolist()) == {size * (size + 1) / 2} else "a plain all-reduce gives a wrong sum"
