"""Runs contenders in turn on the same routes, and counts their time, traffic and memory."""

import gc
import random
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.checkpoint_memory import peak_bytes

Step = Callable[[int], None]  # Takes the step of that number, which decides its route.
WARM_UP = 3  # static_graph and DDP's buckets settle in the first two.


@dataclass(frozen=True)
class Bench:
    device: torch.device
    steps: int
    bf16: bool
    batch_size: int | None
    image_size: int | None
    headlines: dict[str, str] = field(default_factory=dict)  # The comparisons that the run ends with.

    def batch(self, size: int, side: int, classes: int) -> tuple[Tensor, Tensor]:
        """The arguments are this work's defaults."""
        size, side = self.batch_size or size, self.image_size or side
        images = torch.randn(size, 3, side, side, device=self.device).contiguous(memory_format=torch.channels_last)
        return images, torch.randint(classes, (size,), device=self.device)

    def place(self, model: nn.Module) -> Any:
        return model.to(self.device, memory_format=torch.channels_last)

    def loss(self, call: Callable[[Tensor], Any], batch: tuple[Tensor, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            output = call(batch[0])
            return nn.functional.cross_entropy(getattr(output, "logits", output), batch[1])

    def settle(self) -> None:
        dist.all_reduce(torch.zeros(1, device=self.device))
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    weights = [parameter for name, parameter in model.named_parameters() if not name.endswith("logits")]
    optimizer = torch.optim.SGD(weights, 1e-4, momentum=0.9, weight_decay=4e-5, nesterov=True, fused=True)
    for weight in weights:  # Fused SGD wants a buffer for all or for none.
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def written_bytes() -> float:
    """By this process, as Linux counts them. gloo writes to sockets; NCCL's traffic does not show."""
    with suppress(OSError):
        if dist.get_backend() == "gloo":
            return float(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])
    return float("nan")


@dataclass
class Result:
    ms: np.ndarray  # For each step, of the slowest rank.
    sent: float  # Bytes a step, by one rank.
    peak: float  # Bytes above the weights and the optimizer's state.
    warm_up: float  # Seconds.


def race(bench: Bench, contenders: dict[str, Step], warm_up: int = WARM_UP) -> dict[str, Result]:
    """Each step runs every contender, in a fresh order, so that a slow spell of the machine falls on all alike."""
    names, order = list(contenders), random.Random(0)
    seconds, sent = torch.zeros(len(names), warm_up + bench.steps), np.zeros((len(names), warm_up + bench.steps))
    for number in range(warm_up + bench.steps):
        if number == warm_up:  # Or one contender's step would pay for a sweep over the others' objects.
            gc.collect()
            gc.freeze()
        for index in order.sample(range(len(names)), len(names)):
            bench.settle()
            before, start = written_bytes(), time.perf_counter()
            contenders[names[index]](number)
            if bench.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[index, number] = time.perf_counter() - start
            bench.settle()
            sent[index, number] = written_bytes() - before
    gc.unfreeze()
    dist.all_reduce(seconds := seconds.to(bench.device), dist.ReduceOp.MAX)
    times, results = seconds.cpu().numpy(), {}
    for index, name in enumerate(names):
        peak = peak_bytes(partial(contenders[name], 0), bench.device)
        results[name] = Result(
            1e3 * times[index, warm_up:], sent[index, warm_up:].mean(), peak, times[index, :warm_up].sum()
        )
    return results


def count_buckets(results: dict[str, Result], model: nn.Module, but: Container[str]) -> None:
    """Adds the buckets that stock DDP keeps between steps to its peak memory. `distribute` keeps none."""
    for name, result in results.items():
        result.peak += (name not in but) * sum(parameter.nbytes for parameter in model.parameters())


def fastest(results: dict[str, Result], but: Container[str]) -> str:
    return min((name for name in results if name not in but), key=lambda name: results[name].ms.mean())


def ratio(result: Result, other: Result) -> str:
    """The median of the steps' ratios, and its quartiles."""
    return "{1:.2f} ({0:.2f}-{2:.2f})".format(*np.quantile(result.ms / other.ms, [0.25, 0.5, 0.75]))


def table(title: str, results: dict[str, Result], notes: tuple[str, ...] = ()) -> dict[str, list[float]]:
    """Prints each contender against the first, and returns the quartiles of that ratio, taken step by step."""
    first = next(iter(results.values()))
    lines = [f"\n### {title}\n", "| Contender | ms | Ratio | Quartiles | MB sent | Peak MB |", "|---" * 6 + "|"]
    ratios = {name: np.quantile(result.ms / first.ms, [0.25, 0.5, 0.75]).tolist() for name, result in results.items()}
    for name, result in results.items():
        low, middle, high = ratios[name]
        sent = "" if np.isnan(result.sent) else f"{result.sent / 1e6:.1f}"
        cells = f"{np.median(result.ms):.1f} | {middle:.2f} | {low:.2f}-{high:.2f} | {sent} | {result.peak / 1e6:.0f}"
        lines.append(f"| {name} | {cells} |")
    if dist.get_rank() == 0:
        print(*lines, "", *notes, sep="\n", flush=True)
    return ratios
