"""Times things in interleaved repeats, and takes one time for each, on a machine whose speed keeps changing.

A shared core can run at half speed for seconds on end. A median then depends on how long the slow spells were, and a
minimum on who was lucky. But runs that are close in time share a speed, so each run is compared with its neighbours.
"""

import gc
import random
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from zoo.costs.setups import Setup, usable_device

# A step takes what the step before it gave. A chain is the first step's input, and the steps with their names.
Step = Callable[[Any], Any]
Chain = tuple[Any, Sequence[tuple[Hashable, Step]]]

MIN_ROUNDS = 3
WANTED_ROUNDS = 30
PATIENCE = 10  # Slow networks get up to this many times the seconds asked for, to reach the wanted rounds.
WARM_RUNS = 4
WARM_MS = 10.0
MAX_SAMPLES = 500_000
# glibc returns freed memory to the system until it has seen a large block freed. Without one, a network's page faults
# would depend on what the process ran before it.
_LARGE_BLOCK = 31 << 20
NEIGHBOURS = 2  # On each side.
_PASSES = 8
_LAUNCH_BOUND = 0.9  # The share of a pass that the host spends on launches.
_NTH_FASTEST = 3
_SHORTEST_MS = 1e-6  # A clock may give 0.


class Entry(NamedTuple):
    """A time, and how much its repeats varied, as a share of it."""

    ms: float
    spread: float


@contextmanager
def timing_conditions(setup: Setup) -> Iterator[None]:
    threads, collecting, tuning = torch.get_num_threads(), gc.isenabled(), torch.backends.cudnn.benchmark
    torch.empty(_LARGE_BLOCK, dtype=torch.uint8, device="cpu")
    try:
        torch.set_num_threads(setup.threads)
        torch.backends.cudnn.benchmark = True  # As in training, or the kernels timed would be other ones.
        gc.disable()
        with torch.inference_mode(), torch.autocast(torch.device(setup.device).type, enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = tuning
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


def _event_times(chain: Chain, device: torch.device) -> list[float]:
    """The host does not wait between steps, so launches overlap with kernels as they do in a whole network."""
    x, steps = chain
    with torch.accelerator.device_index(device.index):
        events = [torch.Event(device, enable_timing=True) for _ in range(len(steps) + 1)]
        torch.accelerator.synchronize()
        events[0].record()
        for (_, step), event in zip(steps, events[1:], strict=True):
            x = step(x)
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(events)]


def _times(chain: Chain, device: torch.device) -> list[float]:
    if device.type in ("cpu", "mps", "xpu"):
        return _host_times(chain, None if device.type == "cpu" else lambda: torch.accelerator.synchronize(device))
    return _event_times(chain, device)


def waits_for_host(chain: Chain, setup: Setup) -> bool:
    """Whether a GPU ends a warm chain as soon as the host has launched it. Its times are then those of the launches."""
    if (device := usable_device(setup)).type == "cpu":
        return False
    shares = []
    with timing_conditions(setup):
        for _ in range(MIN_ROUNDS):
            torch.accelerator.synchronize(device)
            launching = sum(_host_times(chain, None))
            launched = time.perf_counter()
            torch.accelerator.synchronize(device)
            shares.append(launching / (launching + (time.perf_counter() - launched) * 1e3))
    return bool(np.median(shares) > _LAUNCH_BOUND)


def _warm(chain: Chain, device: torch.device) -> None:
    """A small network speeds up over its first few runs after other work. A long one outgrows the caches anyway."""
    spent = 0.0
    for _ in range(WARM_RUNS):
        if (spent := spent + sum(_times(chain, device))) >= WARM_MS:
            return


def _enough(rounds: int, elapsed: float, seconds: float) -> bool:
    if rounds >= WANTED_ROUNDS:
        return elapsed >= seconds
    return rounds >= MIN_ROUNDS and elapsed >= PATIENCE * seconds


def interleave(
    round_of: Callable[[random.Random], list[Chain]], setup: Setup, seconds: float
) -> list[tuple[Hashable, float]]:
    """Each step's name and ms, in the order in which they ran, from rounds that last at least `seconds` in all.

    A round runs every chain in a fresh order, so a slow spell of the machine falls on all alike. A chain is warmed
    before the run that counts, which then takes what it would if that chain alone ran again and again.
    """
    device, order = usable_device(setup), random.Random(0)
    samples: list[tuple[Hashable, float]] = []
    with timing_conditions(setup):
        for chain in round_of(order):  # Kernels are chosen and compiled on first use.
            _times(chain, device)
        start, rounds = time.perf_counter(), 0
        while not _enough(rounds, time.perf_counter() - start, seconds) and len(samples) < MAX_SAMPLES:
            chains, rounds = round_of(order), rounds + 1
            for chain in order.sample(chains, len(chains)):
                _warm(chain, device)
                samples += zip((name for name, _ in chain[1]), _times(chain, device), strict=True)
    return samples


def _local_speed(excess: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(excess, NEIGHBOURS, "reflect"), 2 * NEIGHBOURS + 1)
    return np.median(np.delete(windows, NEIGHBOURS, axis=1), axis=1)


def _spread(times: np.ndarray) -> float:
    first, middle, third = np.quantile(times, [0.25, 0.5, 0.75])
    return round(float((third - first) / middle), 4)


def summarise(samples: Sequence[tuple[Hashable, float]]) -> dict[Hashable, Entry]:
    """`samples` are names and ms, in the order in which they ran.

    The times are medians, corrected for the speed at each moment, and scaled together to the machine at its fastest.
    The spread is of the uncorrected times: their interquartile range over their median.
    """
    numbers = {name: index for index, name in enumerate(dict.fromkeys(name for name, _ in samples))}
    owner = np.array([numbers[name] for name, _ in samples])
    times = np.maximum([ms for _, ms in samples], _SHORTEST_MS)
    logs, groups = np.log(times), np.split(np.argsort(owner, kind="stable"), np.cumsum(np.bincount(owner))[:-1])
    typical = np.array([np.median(logs[group]) for group in groups])
    for _ in range(_PASSES):
        corrected = logs - _local_speed(logs - typical[owner])
        # Half steps: with whole ones, two things timed in turn would trade their errors for ever.
        typical = (typical + [np.median(corrected[group]) for group in groups]) / 2
    long = typical[owner] >= typical.max() - np.log(4)  # The luckiest of very short runs says little about long ones.
    excess = np.sort((logs - typical[owner])[long])
    fastest = np.exp(typical + excess[min(_NTH_FASTEST - 1, len(excess) // 4)])
    return {name: Entry(float(f"{fastest[i]:.6g}"), _spread(times[groups[i]])) for name, i in numbers.items()}
