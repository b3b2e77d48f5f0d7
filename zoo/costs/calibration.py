"""Fits the sum of a network's layers to the time of the whole, with no negative term.

A free fit trades a larger scale against negative costs. That suits the networks fitted, and prices shallow ones far
too low.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Of the corrections, in relative error. It matters only where the networks differ too little to show them.
_RIDGE = 0.03
_MAX_CALL_SHARE = 0.8  # Of the quickest layer's time.

LayerTimes = Sequence[Sequence[float]]


class Calibration(NamedTuple):
    scale: float
    per_layer: float
    overhead: float
    networks: int
    error: float


def _features(layer_times: LayerTimes) -> np.ndarray:
    return np.array([[sum(times), len(times), 1] for times in layer_times])


def _fit(features: np.ndarray, totals: np.ndarray, slack: float = 0.0) -> np.ndarray:
    """The scale, cost for each layer and constant of least relative error, as a correction to a plain ratio.

    The constant is at least 0, and the cost for each layer at least `-slack` times the scale.
    """
    start = np.array([np.median(totals / features[:, 0]), 0, 0])
    relative = features / totals[:, None]
    ridge = _RIDGE * np.diag(relative.mean(0))
    rows, wanted = np.vstack([relative, ridge]), np.r_[np.ones(len(totals)), ridge @ start]
    edges, fits = np.array([[1, 0, 0], [-slack, 1, 0], [0, 0, 1]]), [start]
    for free in ([0], [0, 1], [0, 2], [0, 1, 2]):  # Each choice of the bounds that are reached.
        weights = np.linalg.lstsq(rows @ edges[:, free], wanted, rcond=None)[0]
        if weights.min() >= 0 and weights[0] > start[0] / 4:  # Noise must not flatten the layers' order.
            fits.append(edges[:, free] @ weights)
    return min(fits, key=lambda fit: np.square(rows @ fit - wanted).sum())


def call_cost(layer_times: LayerTimes, network_times: Sequence[float], quickest: float) -> float:
    """The ms that a layer takes only because it is timed by itself, such as a call into ONNX Runtime."""
    scale, per_layer, _ = _fit(_features(layer_times), np.array(network_times), _MAX_CALL_SHARE * quickest)
    return max(0.0, float(-per_layer / scale))


def calibrate(layer_times: LayerTimes, network_times: Sequence[float]) -> Calibration:
    """The fit to some networks, from each one's layers' times and its own."""
    features, totals = _features(layer_times), np.array(network_times)
    others = ~np.eye(len(totals), dtype=bool)
    errors = [abs(features[i] @ _fit(features[rest], totals[rest]) / totals[i] - 1) for i, rest in enumerate(others)]
    scale, per_layer, overhead = (float(f"{value:.6g}") + 0.0 for value in _fit(features, totals))
    return Calibration(scale, per_layer, overhead, len(totals), round(float(np.mean(errors)), 4))
