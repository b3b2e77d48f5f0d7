"""All that a gate costs in a step: its draw, its call and its bookkeeping, on branches that do next to nothing."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

import router
from benchmarks.speed import stock
from benchmarks.speed.supernet import distribute
from benchmarks.speed.timing import WARM_UP, Bench, Step, race, sgd, table

WIDTH, SURVIVAL = 8, 0.5


def cost(bench: Bench, count: int) -> Any:
    branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count)).to(bench.device)
    for branch in branches:
        branch.weight.data /= count
    x = torch.randn(4, WIDTH, device=bench.device)

    def gated() -> Any:
        return router.attach(
            nn.Sequential(*(router.Skip(b, survival=SURVIVAL) for b in copy.deepcopy(branches))), seed=0
        )

    twin, routes = gated(), []  # Every contender takes these routes: the gated ones draw them from the same seed.
    for _ in range(WARM_UP + bench.steps):
        twin(x)
        routes.append(twin.router.route)

    def plain(by_hand: bool) -> Step:
        optimizer, parameters = sgd(own := copy.deepcopy(branches)), list(own.parameters())

        def step(number: int) -> None:
            y = x.clone().requires_grad_()
            for branch, kept in zip(own, routes[number].values(), strict=True):
                y = y + branch(y) / SURVIVAL if kept else y
            y.sum().backward()
            if by_hand:
                stock.all_reduce_by_hand(parameters)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def routed(wrap: Any) -> Step:
        call, optimizer = wrap(model := gated()), sgd(model)

        def step(number: int) -> None:
            call(x.clone().requires_grad_()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    contenders = {
        "the floor": plain(False),
        "all-reduce by hand": plain(True),
        "gates, with no wrapper": routed(lambda model: model),
        "distribute": routed(distribute),
    }
    floor, *others = (results := race(bench, contenders)).items()
    notes = [
        f"{name}: {1e3 * np.median(r.ms - floor[1].ms) / count:.0f} us a gate above the floor." for name, r in others
    ]
    return table(f"{count} gates", results, tuple(notes))
