"""Times a step under `distribute` beside stock DDP. The contenders take turns, so that they share any noise."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import router

LAYERS, WARM_UP, MAX_ROUNDS, SECONDS = 12, 3, 40, 3.0
Wrap = Callable[[nn.Module], nn.Module]
# For each model, whether half of its layers are skipped, and stock DDP's settings that suit it.
WORKS: dict[str, tuple[bool, dict[str, Wrap]]] = {
    "a fixed model": (False, {"stock DDP": partial(DistributedDataParallel, gradient_as_bucket_view=True)}),
    "a routed model": (
        True,
        {
            "static_graph": partial(DistributedDataParallel, static_graph=True, gradient_as_bucket_view=True),
            "find_unused_parameters": partial(DistributedDataParallel, find_unused_parameters=True),
        },
    ),
}


def _timer(routed: bool, wrap: Wrap, device: torch.device) -> Callable[[], float]:
    width, rows = (256, 64) if device.type == "cpu" else (2048, 1024)
    layers = [nn.Sequential(nn.Linear(width, width, device=device), nn.Tanh()) for _ in range(LAYERS)]
    if routed:  # With one seed, each contender takes the same route in a round.
        model = wrap(router.attach(nn.Sequential(layers[0], *(router.Skip(layer, 0.5) for layer in layers[1:])), 0))
    else:
        model = wrap(nn.Sequential(*layers))
    x = torch.randn(rows, width, device=device)

    def step() -> float:
        dist.all_reduce(ready := x.new_zeros(1))
        ready.item()
        began = time.perf_counter()
        model(x).square().mean().backward()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds = time.perf_counter() - began
        model.zero_grad()
        return seconds

    return step


def ratios(work: str, device: torch.device) -> dict[str, float]:
    """Collective. The median, over the rounds, of `distribute`'s time for a forward and backward to each rival's."""
    routed, rivals = WORKS[work]
    steps = {name: _timer(routed, wrap, device) for name, wrap in {"ours": router.distribute, **rivals}.items()}
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + SECONDS
    for number in range(WARM_UP + MAX_ROUNDS):
        rounds.append({name: steps[name]() for name in list(steps)[:: 1 if number % 2 else -1]})
        if number >= 2 * WARM_UP and router.any_rank(time.monotonic() > deadline):
            break
    return {
        f"{work}, to {name}": round(median(times["ours"] / times[name] for times in rounds[WARM_UP:]), 3)
        for name in rivals
    }
