"""Measures the memory that activation checkpointing saves in one forward and backward pass.

python -m benchmarks.checkpoint_memory

The figure is the allocator's peak above the weights and the batch. It includes the gradients, and repeats exactly.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import zoo

CASES = [
    ("sd_resnet110", 64, 32, "weights"),
    ("sd_resnet50", 8, 224, "weights"),
    ("proxyless", 8, 224, "weights"),
    ("proxyless", 8, 224, "architecture"),
]


def peak_bytes(step: Callable[[], None], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    results: Any = profiler.profiler
    held = peak = 0
    for event in sorted(results.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def measure(name: str, batch: int, size: int, phase: str, device: torch.device) -> list[float]:
    """In MiB, on one route: without checkpoints, with the usual kind, and with the reentrant kind."""
    torch.manual_seed(0)
    model: Any = zoo.create_model(name).to(device)
    images, route, peaks = torch.randn(batch, 3, size, size, device=device), model.router.sample(), []

    def step() -> None:
        with model.router.replay(route), model.router.phase(phase):
            output = model(images)
        getattr(output, "logits", output).square().mean().backward()

    for enable, reentrant in ((False, False), (True, False), (True, True)):
        model.zero_grad()
        model.set_grad_checkpointing(enable, reentrant)
        peaks.append(peak_bytes(step, device) / 2**20)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    print("| Model | Batch | Phase | No checkpoints | Checkpoints | Reentrant |\n|---|---|---|---|---|---|")
    for name, batch, size, phase in CASES:
        peaks = " | ".join(f"{peak:.0f} MiB" for peak in measure(name, batch, size, phase, device))
        print(f"| `{name}` | {batch} at {size} px | {phase} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
