"""Interleaved repeats, and the statistic that is taken from them."""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from zoo.latency.setups import Setup, usable_device
from zoo.latency.table import Entry

# A step takes what the step before it gave. A chain is the first step's input, and the steps with their names.
Step = Callable[[Any], Any]
Chain = tuple[Any, Sequence[tuple[Hashable, Step]]]

WARM_UP_ROUNDS = 1
MIN_ROUNDS = 10
MAX_ROUNDS = 2000
QUANTILE = 0.1
# glibc returns freed memory to the system until it has seen a large block freed. Without one, a network's page faults
# would depend on what the process ran before it.
_LARGE_BLOCK = 31 << 20


@contextmanager
def timing_conditions(setup: Setup) -> Iterator[None]:
    threads, collecting = torch.get_num_threads(), gc.isenabled()
    torch.empty(_LARGE_BLOCK, dtype=torch.uint8, device="cpu")
    try:
        torch.set_num_threads(setup.threads)
        gc.disable()
        with torch.inference_mode(), torch.autocast(torch.device(setup.device).type, enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
        if collecting:
            gc.enable()


def _host_times(chain: Chain, wait: Callable[[], None] | None) -> list[float]:
    (x, steps), marks = chain, [time.perf_counter()]
    for _, step in steps:
        x = step(x)
        if wait:
            wait()
        marks.append(time.perf_counter())
    return [(end - start) * 1e3 for start, end in pairwise(marks)]


def _cuda_times(chain: Chain, device: torch.device) -> list[float]:
    """The host does not wait between steps, so launches overlap with kernels as they do in a whole network."""
    x, steps = chain
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]
        torch.cuda.synchronize()
        events[0].record()
        for (_, step), event in zip(steps, events[1:], strict=True):
            x = step(x)
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(events)]


def _times(chain: Chain, device: torch.device) -> list[float]:
    if device.type == "cuda":
        return _cuda_times(chain, device)
    return _host_times(chain, None if device.type == "cpu" else lambda: torch.accelerator.synchronize(device))


def interleave(
    round_of: Callable[[random.Random], list[Chain]], setup: Setup, seconds: float
) -> dict[Hashable, list[float]]:
    """Each step's times in ms, by its name, from rounds that last at least `seconds` in all.

    A round runs every chain in a fresh order, so a slow spell of the machine falls on all alike. A chain runs twice
    and the second run counts: the caches then hold what they would if that chain alone ran again and again.
    """
    device, order, times = usable_device(setup), random.Random(0), defaultdict(list)
    with timing_conditions(setup):
        for _ in range(WARM_UP_ROUNDS):
            for chain in round_of(order):
                _times(chain, device)
        end = time.perf_counter() + seconds
        for index in range(MAX_ROUNDS):
            if index >= MIN_ROUNDS and time.perf_counter() >= end:
                break
            chains = round_of(order)
            for chain in order.sample(chains, len(chains)):
                _times(chain, device)
                for (name, _), ms in zip(chain[1], _times(chain, device), strict=True):
                    times[name].append(ms)
    return dict(times)


def summarise(times: Sequence[float]) -> Entry:
    """A low quantile, since other work only ever adds time; and the interquartile range over the median."""
    low, first, middle, third = np.quantile(times, [QUANTILE, 0.25, 0.5, 0.75])
    return Entry(float(f"{low:.6g}"), round(float((third - first) / middle), 4) if middle else 0.0)
