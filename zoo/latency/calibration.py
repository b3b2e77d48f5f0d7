"""Fits the sum of a network's layers to the time of the whole."""

from collections.abc import Sequence

import numpy as np

from zoo.latency.table import Calibration

# Of the corrections, in relative error. It matters only where the networks differ too little to show them.
_RIDGE = 0.03


def _fit(features: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Least squares of the relative error, as a correction to a plain ratio."""
    start = np.array([np.median(wholes / features[:, 0]), 0, 0])
    relative = features / wholes[:, None]
    size = relative.mean(0)
    rows = np.vstack([relative / size, _RIDGE * np.eye(3)])
    fitted = start + np.linalg.lstsq(rows, np.r_[1 - relative @ start, np.zeros(3)], rcond=None)[0] / size
    return fitted if fitted[0] > start[0] / 4 else start  # Noise must not flatten or invert the layers' order.


def calibrate(layer_times: Sequence[Sequence[float]], whole_times: Sequence[float]) -> Calibration:
    """From each network's layers' times, and its own."""
    features = np.array([[sum(times), len(times), 1] for times in layer_times])
    wholes = np.array(whole_times)
    others = ~np.eye(len(wholes), dtype=bool)
    errors = [abs(features[i] @ _fit(features[rest], wholes[rest]) / wholes[i] - 1) for i, rest in enumerate(others)]
    scale, per_layer, overhead = (float(f"{value:.6g}") for value in _fit(features, wholes))
    return Calibration(scale, per_layer, overhead, len(wholes), round(float(np.mean(errors)), 4))
