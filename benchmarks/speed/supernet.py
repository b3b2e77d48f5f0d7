"""Steps of the ProxylessNAS supernet."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import router
import zoo
from benchmarks.speed import stock
from benchmarks.speed.timing import WARM_UP, Bench, Step, count_buckets, fastest, race, ratio, sgd, table
from zoo.costs import CostTable

BATCH = 16, 96, 1000
FLOOR = "no communication"


def path_at(model: Any, number: int) -> list[int]:
    draws = random.Random(number)
    return [draws.randrange(len(slot.candidates)) for slot in model.space.slots]


def plain(bench: Bench, supernet: Any, wrap: Any = None, by_hand: bool = False, **kind: bool) -> Step:
    model, batch = bench.place(stock.PlainSupernet(supernet, **kind)), bench.batch(*BATCH)
    call, optimizer, parameters = wrap(model) if wrap else model, sgd(model), list(model.parameters())

    def step(number: int) -> None:
        model.take(path_at(supernet, number))
        bench.loss(call, batch).backward()
        if by_hand:
            stock.all_reduce_by_hand(parameters)
        optimizer.step()
        optimizer.zero_grad()

    return step


def routed(bench: Bench, supernet: Any, wrap: Any, estimator: str | None = None, path: Any = path_at) -> Step:
    """With an `estimator`, an architecture step. A replayed route is still drawn, so drawing is timed too."""
    model, batch = bench.place(copy.deepcopy(supernet)), bench.batch(*BATCH)
    call, choices = wrap(model), model.gates()
    optimizer = torch.optim.Adam([c.logits for c in choices.values()], 1e-3, fused=True) if estimator else sgd(model)
    phase = ("architecture", estimator) if estimator else ("weights",)

    def step(number: int) -> None:
        with model.router.replay(dict(zip(choices, path(model, number), strict=True))), model.router.phase(*phase):
            bench.loss(call, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def distribute(model: Any) -> Any:
    return router.distribute(model, broadcast_buffers=False)


def weights(bench: Bench, create: Callable[[], Any]) -> Any:
    supernet, static = create(), functools.partial(stock.ddp, static_graph=True)
    find_unused = functools.partial(stock.ddp, find_unused_parameters=True)
    rivals = {
        "all-reduce by hand": plain(bench, supernet, by_hand=True),
        "find_unused_parameters": plain(bench, supernet, find_unused),
        "skip_all_reduce_unused_params": plain(bench, supernet, stock.skip_unused),
    }
    contenders = {
        FLOOR: plain(bench, supernet),
        "distribute": routed(bench, supernet, distribute),
        **rivals,
        "routed, stock static_graph": routed(bench, supernet, static),
    }
    paths = [path_at(supernet, number) for number in range(WARM_UP, WARM_UP + bench.steps)]
    active = np.mean([sum(p.nbytes for p in supernet.subnet(path).parameters()) for path in paths])
    results, ranks = race(bench, contenders), dist.get_world_size()
    note = f"The active gradients are {active / 1e6:.1f} MB a step."
    if ranks > 1 and not np.isnan(sent := results["distribute"].sent):
        note += f" distribute sends {sent / (active * 2 * (ranks - 1) / ranks):.3f} times what a ring needs for them."
    count_buckets(results, supernet, but=[FLOOR, "distribute", "all-reduce by hand"])
    best = fastest(results, but=contenders.keys() - rivals.keys())
    for name, other in (
        ("distribute", FLOOR),
        ("distribute", best),
        ("routed, stock static_graph", "find_unused_parameters"),
    ):
        bench.headlines[f"Supernet: {name} to {other}"] = ratio(results[name], results[other])
    return table("Supernet, weight step", results, (note,))


def kernels(bench: Bench, create: Callable[[], Any]) -> Any:
    supernet, static = create(), functools.partial(stock.ddp, static_graph=True)
    contenders = {
        "stock kernels": plain(bench, supernet, stock_kernels=True),
        "our kernels": plain(bench, supernet),
        "multiply by zero": plain(bench, supernet, static, multiply=True, stock_kernels=True),
    }
    return table("Supernet, other ways to compute it", race(bench, contenders))


def candidates(bench: Bench, create: Callable[[], Any]) -> Any:
    supernet, wide = create(), create()
    for name, choice in wide.gates().items():
        copies = [copy.deepcopy(candidate) for _ in range(10) for candidate in choice.candidates]
        wide.set_submodule(name, router.Choice(copies, choice.costs * 10))
    terms = [(name, choice.costs) for name, choice in router.attach(wide).gates().items()]
    wide.cost_table = CostTable("macs", {name: len(costs) for name, costs in terms}, terms)

    def wide_path(model: Any, number: int) -> list[int]:
        draws, pairs = random.Random(number), zip(path_at(model, number), model.space.slots, strict=True)
        return [way + len(slot.candidates) * draws.randrange(10) for way, slot in pairs]

    contenders = {
        "distribute": routed(bench, supernet, distribute),
        "distribute, 10 times the candidates": routed(bench, wide, distribute, path=wide_path),
    }
    return table("Supernet, more candidates", race(bench, contenders))


def architecture(bench: Bench, create: Callable[[], Any]) -> Any:
    supernet = create()
    contenders = {"weight step": routed(bench, supernet, distribute)}
    contenders |= {name: routed(bench, supernet, distribute, name) for name in ("two-path", "full")}
    return table("Supernet, architecture step", race(bench, contenders))


def compiled(bench: Bench, create: Callable[[], Any]) -> Any:
    supernet = create()
    every = max(len(slot.candidates) for slot in supernet.space.slots)

    def warm_path(model: Any, number: int) -> list[int]:
        return [number % len(slot.candidates) for slot in model.space.slots]

    def path(model: Any, number: int) -> list[int]:
        return (warm_path if number < every else path_at)(model, number)

    contenders = {
        FLOOR: plain(bench, supernet),
        "distribute": routed(bench, supernet, distribute, path=path),
        "distribute, compiled": routed(bench, supernet, lambda model: torch.compile(distribute(model)), path=path),
    }
    results = race(bench, contenders, warm_up=every)
    note = f"Compiling every candidate took {results['distribute, compiled'].warm_up:.0f} s."
    return table("Supernet, torch.compile", results, (note,))


def creator(space: str) -> Callable[[], Any]:
    return functools.partial(zoo.create_model, "proxyless", space=space)
