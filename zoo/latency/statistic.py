"""From repeated timings to one time for each thing timed, on a machine whose speed keeps changing.

A shared core can run at half speed for seconds on end. A median then depends on how long the slow spells were, and a
minimum on who was lucky. But runs that are close in time share a speed, so each run is compared with its neighbours.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from zoo.latency.table import Entry

NEIGHBOURS = 2  # On each side.
_PASSES = 8
_NTH_FASTEST = 3
_SHORTEST_MS = 1e-6  # A clock may give 0.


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
