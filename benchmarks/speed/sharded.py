"""Steps of a transformer with LayerDrop under FSDP2."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import router
from benchmarks.speed.timing import WARM_UP, Bench, Step, race, table

RATE, LAYERS, LENGTH = 0.2, 12, 32


class Layer(nn.Module):
    """Without a gate it does as it is told: runs, is skipped, or runs and is discarded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.gate: router.Gate | None = None
        self.kept, self.always_runs = True, False

    def forward(self, x: Tensor) -> Tensor:
        kept = self.kept if self.gate is None else self.gate()
        if not kept and self.always_runs:
            self.inner(x)
        return self.inner(x) if kept else x


def layerdrop(bench: Bench, width: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bench.bf16 else MixedPrecisionPolicy()
    options: Any = {"mesh": init_device_mesh(bench.device.type, (dist.get_world_size(),)), "mp_policy": policy}
    plain = nn.Sequential(nn.Linear(width, width), *(Layer(width) for _ in range(LAYERS)))
    tokens = torch.randn(bench.batch_size or 16, LENGTH, width, device=bench.device)
    routed = copy.deepcopy(plain)
    for layer in routed[1:]:
        layer.gate = router.Gate(1 - RATE, layer.inner)
    router.shard(router.attach(routed, seed=0), **options)
    routes = [routed.router.sample() for _ in range(WARM_UP + bench.steps)]

    def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def stock(drops: bool, always_runs: bool = False) -> Step:
        model = copy.deepcopy(plain)
        for layer in model[1:]:
            fully_shard(layer.inner, **options)
        optimizer = torch.optim.AdamW(fully_shard(model, **options).parameters(), 1e-4)

        def step(number: int) -> None:
            for layer, kept in zip(model[1:], routes[number].values(), strict=True):
                layer.kept, layer.always_runs = kept or not drops, always_runs
            train(model, optimizer)

        return step

    optimizer = torch.optim.AdamW(routed.parameters(), 1e-4)

    def ours(number: int) -> None:
        with routed.router.replay(routes[number]):
            train(routed, optimizer)

    contenders = {
        "fully_shard, no LayerDrop": stock(drops=False),
        "fully_shard, a dropped layer's forward still runs": stock(drops=True, always_runs=True),
        "fully_shard, skipping by hand on a common route": stock(drops=True),
        "router.shard": ours,
    }
    results = race(bench, contenders)
    saved = 1 - results["router.shard"].ms.sum() / results["fully_shard, no LayerDrop"].ms.sum()
    dropped = 1 - sum(sum(route.values()) for route in routes[WARM_UP:]) / bench.steps / LAYERS
    note = f"Over all steps, {saved:.1%} of the time is saved, and {dropped:.1%} of the layers' FLOPs."
    return table(f"LayerDrop at {RATE} under FSDP2", results, (note,))
