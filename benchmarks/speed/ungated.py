"""Steps of models that have no gates: a fixed network, and experts that differ by rank."""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.speed import stock
from benchmarks.speed.depth import stepper
from benchmarks.speed.supernet import distribute
from benchmarks.speed.timing import Bench, Step, count_buckets, fastest, race, ratio, sgd, table

LAYERS, EXPERTS, CHOSEN, TOKENS = 4, 8, 2, 512


def fixed(bench: Bench, name: str) -> Any:
    model, batch = timm.create_model(name), bench.batch(16, 64, 1000)
    wraps = stock.rivals("stock DDP") | {
        "static_graph": partial(stock.ddp, static_graph=True),
        "distribute": distribute,
    }
    results = race(bench, {label: stepper(bench, copy.deepcopy(model), wrap, batch) for label, wrap in wraps.items()})
    ours, best = results["distribute"], fastest(results, but=["distribute"])
    bench.headlines[f"{name}: distribute to the best stock setting ({best})"] = ratio(ours, results[best])
    count_buckets(results, model, but=["distribute"])
    memory = f"{ours.peak / 1e6:.0f} MB to {results['stock DDP'].peak / 1e6:.0f}"
    bench.headlines[f"{name}: peak memory with buckets, distribute to DDP with bucket views"] = memory
    return table(f"{name}, with no gates", results)


class Experts(nn.Module):
    """Each layer runs the experts that the step's number and the rank pick, each on a share of the tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def expert() -> nn.Module:
            return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        self.layers = nn.ModuleList(nn.ModuleList(expert() for _ in range(EXPERTS)) for _ in range(LAYERS))

    def forward(self, x: Tensor, number: int) -> Tensor:
        picker = random.Random(f"{number} {dist.get_rank()}")
        for layer in self.layers:
            picks = sorted(picker.sample(range(EXPERTS), CHOSEN))
            x = x + torch.cat([layer[pick](share) for pick, share in zip(picks, x.chunk(CHOSEN), strict=True)])
        return x


def experts(bench: Bench, width: int) -> Any:
    model, tokens = Experts(width).to(bench.device), torch.randn(TOKENS, width, device=bench.device)

    def contender(wrap: Callable[[nn.Module], nn.Module]) -> Step:
        call = wrap(own := copy.deepcopy(model))
        optimizer = sgd(own)

        def step(number: int) -> None:
            with torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.bf16):
                loss = call(tokens, number).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    wraps = stock.rivals("find_unused_parameters", find_unused_parameters=True) | {"distribute": distribute}
    results = race(bench, {label: contender(wrap) for label, wrap in wraps.items()})
    count_buckets(results, model, but=["distribute"])
    best = fastest(results, but=["distribute"])
    headline = f"Experts by rank: distribute to the best stock setting ({best})"
    bench.headlines[headline] = ratio(results["distribute"], results[best])
    note = "Stock DDP needs find_unused_parameters here. With skip_all_reduce_unused_params its ranks would mismatch."
    return table(f"{CHOSEN} of {EXPERTS} experts on each rank", results, (note,))
