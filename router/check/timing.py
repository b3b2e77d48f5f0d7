"""Times a step under `distribute` beside stock DDP. The contenders take turns, so that they share any noise."""

import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import router

LAYERS, WARM_UP, MAX_ROUNDS, SECONDS = 12, 3, 40, 3.0
WORKS = FIXED, SKIPPING = "a fixed model", "a model that skips half its layers"
Model = Callable[[torch.Tensor, list[bool]], torch.Tensor]


class _PlainSkips(nn.ModuleList):
    """What people write without a router. Every rank here skips the same layers, which is its best case."""

    def forward(self, x: torch.Tensor, kept: list[bool]) -> torch.Tensor:
        for layer, runs in zip(self, kept, strict=True):
            x = torch.add(x, layer(x), alpha=2) if runs else x
        return x


def _plain(wrap: Callable[..., nn.Module], layers: list[nn.Module], **options: bool) -> Model:
    return wrap(_PlainSkips(layers), **options)


def _routed(wrap: Callable[..., nn.Module], layers: list[nn.Module], **options: bool) -> Model:
    model: Any = router.attach(nn.Sequential(*(router.Skip(layer, 0.5) for layer in layers)))
    wrapped = wrap(model, **options)

    def call(x: torch.Tensor, kept: list[bool]) -> torch.Tensor:
        with model.router.replay({str(index): int(runs) for index, runs in enumerate(kept)}):
            return wrapped(x)

    return call


def _contenders(work: str) -> dict[str, Callable[[list[nn.Module]], Model]]:
    stock = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    if work == FIXED:
        return {"ours": partial(_plain, router.distribute), "stock DDP": partial(_plain, stock)}
    return {
        "ours": partial(_routed, router.distribute),
        "find_unused_parameters": partial(_plain, stock, find_unused_parameters=True),
        "static_graph with the router": partial(_routed, stock, static_graph=True),
    }


def _timer(build: Callable[[list[nn.Module]], Model], device: torch.device) -> Callable[[list[bool]], float]:
    width, rows = (256, 64) if device.type == "cpu" else (2048, 1024)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width, device=device), nn.Tanh()) for _ in range(LAYERS))
    model, x = build(list(layers)), torch.randn(rows, width, device=device)

    def step(kept: list[bool]) -> float:
        dist.all_reduce(ready := x.new_zeros(1))
        ready.item()
        began = time.perf_counter()
        model(x, kept).square().mean().backward()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds = time.perf_counter() - began
        layers.zero_grad()
        return seconds

    return step


def ratios(work: str, device: torch.device) -> dict[str, float]:
    """Collective. The median, over the rounds, of `distribute`'s time for a forward and backward to each rival's."""
    steps = {name: _timer(build, device) for name, build in _contenders(work).items()}
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + SECONDS
    for number in range(WARM_UP + MAX_ROUNDS):
        idle = [] if work == FIXED else random.Random(number).sample(range(LAYERS), LAYERS // 2)
        kept = [index not in idle for index in range(LAYERS)]
        rounds.append({name: steps[name](kept) for name in list(steps)[:: 1 if number % 2 else -1]})
        if number >= 2 * WARM_UP and router.any_rank(time.monotonic() > deadline):
            break
    return {
        f"{work}, to {name}": round(median(times["ours"] / times[name] for times in rounds[WARM_UP:]), 3)
        for name in steps
        if name != "ours"
    }
