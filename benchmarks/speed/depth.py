"""Steps of networks with stochastic depth."""

import copy
from typing import Any

import timm
import torch
from timm.layers import DropPath
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import zoo
from benchmarks.speed import stock
from benchmarks.speed.supernet import distribute
from benchmarks.speed.timing import WARM_UP, Bench, Step, race, sgd, table

DROP_RATE = 0.4


def stepper(bench: Bench, model: nn.Module, wrap: Any, batch: Any, routes: Any = None) -> Step:
    call, optimizer = wrap(bench.place(model)), sgd(model)

    def forward(number: int) -> torch.Tensor:
        if routes is None:
            return bench.loss(call, batch)
        with model.router.replay(routes[number]):
            return bench.loss(call, batch)

    def step(number: int) -> None:
        forward(number).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def static(model: nn.Module) -> nn.Module:
    return stock.ddp(model, static_graph=True)


def resnet(bench: Bench, name: str) -> Any:
    model, batch = zoo.create_model(name, seed=0), bench.batch(64, 32, 10)
    routes = [model.router.sample() for _ in range(WARM_UP + bench.steps)]
    (constant, _), (masked, masked_blocks), (skipping, blocks) = (stock.plain_resnet(model) for _ in range(3))
    for block, ours in zip(masked_blocks, model.blocks, strict=True):
        block.mask = DropPath(1 - ours.skip.survival)
    floor = stepper(bench, skipping, lambda model: model, batch)

    def floor_step(number: int) -> None:
        for block, kept in zip(blocks, routes[number].values(), strict=True):
            block.kept = kept
        floor(number)

    contenders = {
        "constant depth": stepper(bench, constant, static, batch),
        "timm's drop path": stepper(bench, masked, static, batch),
        "distribute": stepper(bench, model, distribute, batch, routes),
        "the floor": floor_step,
    }
    kept = sum(sum(route.values()) for route in routes[WARM_UP:]) / bench.steps / len(blocks)
    results = race(bench, contenders)
    share = results["distribute"].ms.sum() / results["constant depth"].ms.sum()
    return table(name, results, (f"Over all steps, distribute takes {share:.3f} and keeps {kept:.1%} of the blocks.",))


def flops(model: nn.Module, images: torch.Tensor) -> int:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(images)
    return counter.get_total_flops()


def converted(bench: Bench, name: str) -> Any:
    batch = bench.batch(32, 96, 1000)
    options = {"img_size": batch[0].shape[-1]} if "vit" in name else {}
    whole, masked = (timm.create_model(name, drop_path_rate=rate, **options) for rate in (0.0, DROP_RATE))
    model = zoo.add_stochastic_depth(copy.deepcopy(whole), DROP_RATE, seed=0)
    routes, image, counts = [model.router.sample() for _ in range(WARM_UP + bench.steps)], batch[0][:1].cpu(), []
    for route in routes[WARM_UP:]:
        with model.router.replay(route):
            counts.append(flops(model, image))
    flops_saved = 1 - sum(counts) / len(counts) / flops(whole, image)
    per_sample = zoo.add_stochastic_depth(copy.deepcopy(whole), DROP_RATE, per_sample=True, seed=0)
    fewer = {
        "distribute": flops_saved,
        "per sample": 1 - flops(per_sample, batch[0].cpu()) / flops(whole, batch[0].cpu()),
    }
    contenders = {
        "timm's drop path": stepper(bench, masked, static, batch),
        "constant depth": stepper(bench, whole, static, batch),
        "distribute": stepper(bench, model, distribute, batch, routes),
        "per sample": stepper(bench, per_sample, distribute, batch),
    }
    results = race(bench, contenders)
    saved = {way: 1 - results[way].ms.sum() / results["timm's drop path"].ms.sum() for way in fewer}
    notes = [
        f"Over all steps, {way} saves {saved[way]:.1%} of the time, and {fewer[way]:.1%} of the FLOPs." for way in fewer
    ]
    return table(name, results, tuple(notes))
