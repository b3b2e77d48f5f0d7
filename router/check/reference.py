"""The check's small network, and what one process would compute with it. Nothing here uses the router."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH = 16
SURVIVAL = 0.5  # Its inverse is exact in half precision.
EXPERTS = 4  # The last is never used.
_DELAY_SIDE, _DELAY_ROUNDS = 4096, 8


@dataclass(frozen=True)
class Pattern:
    """One way to train. Each field adds something to a plain step."""

    skips: bool = True
    choices: bool = True
    phase: str = "weights"
    checkpoint: str = ""  # "reentrant" or "non-reentrant".
    batches: int = 1  # Accumulated in one step.
    autocast: bool = False
    reduce_dtype: torch.dtype | None = None
    sync_batchnorm: bool = False
    ranks_differ: bool = False
    collective: bool = False  # In the backward pass.
    side_stream: bool = False
    stock: bool = False  # Under `DistributedDataParallel(static_graph=True)`.


def make_layers(pattern: Pattern) -> nn.ModuleDict:
    def block() -> nn.Module:
        norm = nn.SyncBatchNorm if pattern.sync_batchnorm else nn.BatchNorm1d
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), norm(WIDTH), nn.Tanh())

    layers = nn.ModuleDict({"stem": block(), "head": nn.Linear(WIDTH, WIDTH)})
    if pattern.skips:
        layers.update({"skipped": block(), "gated": block(), "deep": nn.ModuleList([block(), block()])})
    if pattern.choices:
        layers["candidates"] = nn.ModuleList([block(), block(), nn.Identity()])
    if pattern.ranks_differ:
        layers["experts"] = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))
    if pattern.side_stream:
        layers["side"] = nn.Linear(WIDTH, WIDTH)
    return layers


class _SumGradient(torch.autograd.Function):
    """Sums its gradient over the ranks, as SyncBatchNorm and a gathered contrastive loss do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        dist.all_reduce(total := grads[0].contiguous().clone())
        return total


class _SlowGradient(torch.autograd.Function):
    """Keeps its stream busy in backward, so that whoever reads the next gradients without waiting reads too early."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        busy = torch.zeros(_DELAY_SIDE, _DELAY_SIDE, device=grads[0].device)
        for _ in range(_DELAY_ROUNDS):
            busy = busy @ busy
        return grads[0] + busy[0, 0]


def before_gates(layers: Any, pattern: Pattern, x: Tensor) -> Tensor:
    x = layers.stem(x)
    return _SumGradient.apply(x) if pattern.collective else x


def after_gates(layers: Any, pattern: Pattern, x: Tensor, inputs: Tensor, turn: int, side: Any = None) -> Tensor:
    """`turn` differs between ranks, and picks the experts. `side` is a CUDA stream, if the side layer gets its own."""
    if pattern.ranks_differ:
        for expert in layers.experts[turn % EXPERTS : min(turn % EXPERTS + 2, EXPERTS - 1)]:
            x = expert(x).tanh()
    y = layers.head(x)
    if not pattern.side_stream:
        return y
    if side is None:
        return y + layers.side(inputs)
    side.wait_stream(main := torch.cuda.current_stream())
    with torch.cuda.stream(side):
        extra = _SlowGradient.apply(layers.side(inputs))
    main.wait_stream(side)
    inputs.record_stream(side)
    extra.record_stream(main)
    return y + extra


def forward(
    layers: Any, logits: Tensor, pattern: Pattern, route: Mapping[str, int], inputs: Tensor, turn: int
) -> Tensor:
    """The route, by plain `if`s."""
    x = before_gates(layers, pattern, inputs)
    if pattern.skips:
        for name, gate in (("skipped", "gates.skip"), ("gated", "gates.gate")):
            if route[gate]:
                x = x + layers[name](x) / SURVIVAL
        for layer in layers.deep[: route["gates.depth"]]:
            x = layer(x)
    if pattern.choices:
        y = layers.candidates[route["gates.choice"]](x)
        if pattern.phase != "weights":  # Each term is zero, and its derivative by p is that candidate's output.
            for p, candidate in zip(logits.softmax(0), layers.candidates, strict=True):
                with torch.no_grad():
                    output = copy.deepcopy(candidate)(x).detach()
                y = y + (p - p.detach()) * output
        x = y
    return after_gates(layers, pattern, x, inputs, turn)


def average(parameters: list[Tensor]) -> list[Tensor | None]:
    """Collective. Each gradient's sum over the ranks, divided by their number. None where no rank has one."""
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    used = grads[0].new_tensor([p.grad is not None for p in parameters])
    dist.all_reduce(flat := torch.cat([used, *(grad.flatten() for grad in grads)]))
    counts, *sums = flat.split([len(used), *(p.numel() for p in parameters)])
    parts = zip(counts.tolist(), sums, parameters, strict=True)
    return [total.view_as(p) / dist.get_world_size() if count else None for count, total, p in parts]
