"""Times the pieces of networks, and fits their sum to the time of whole networks, with no negative term.

A free fit trades a larger scale against negative costs. That suits the networks fitted, and prices shallow ones far
too low.
"""

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from zoo.costs.measuring import MAX_SECONDS, runner
from zoo.costs.setups import Setup, hardware
from zoo.costs.table import CostTable
from zoo.costs.timing import Chain, Step, interleave, summarise, waits_for_host
from zoo.util.checks import check_number
from zoo.util.console import warn

Piece = tuple[nn.Module, Sequence[Tensor]]  # A module in eval mode, and its inputs, on the device.

# Of the corrections, in relative error. It matters only where the networks differ too little to show them.
_RIDGE = 0.03
_MAX_CALL_SHARE = 0.8  # Of the quickest layer's time.
_POWERS = 0.75, 1.5
_LEAST_SPAN = 0.4  # Of the networks' log times. Over less, a bend would be noise.
_NO_TIME = 1e-6  # Of a route that leaves out everything.

LayerTimes = Sequence[Sequence[float]]


class Calibration(NamedTuple):
    """A network takes `overhead`, plus `scale * ms + per_layer` for each piece, to the `power`. See `CostTable`."""

    scale: float
    per_layer: float
    overhead: float
    power: float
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


def _bent(features: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, float]:
    """`_fit`, and the power of its sum that fits best. A line would underprice the networks that outgrow the caches."""
    weights = _fit(features, totals)
    sums = np.log(features @ weights)
    if np.ptp(sums) < _LEAST_SPAN:
        return weights, 1.0
    power = float(np.clip(np.polyfit(sums, np.log(totals), 1)[0], *_POWERS))
    return weights * np.exp(np.mean(np.log(totals) / power - sums)), power


def calibrate(layer_times: LayerTimes, network_times: Sequence[float]) -> Calibration:
    """The fit to some networks, from each one's layers' times and its own. It is bent only where that clearly helps."""
    features, totals = _features(layer_times), np.array(network_times)

    def calibration(fit: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]) -> Calibration:
        left_out = [fit(features[rest], totals[rest]) for rest in ~np.eye(len(totals), dtype=bool)]
        predicted = np.array(
            [(row @ weights) ** power for row, (weights, power) in zip(features, left_out, strict=True)]
        )
        weights, power = fit(features, totals)
        scale, per_layer, overhead, power = (float(f"{value:.6g}") + 0.0 for value in (*weights, power))
        return Calibration(scale, per_layer, overhead, power, round(float(np.mean(abs(predicted / totals - 1))), 4))

    straight, bent = calibration(lambda *data: (_fit(*data), 1.0)), calibration(_bent)
    return bent if bent.error < 0.8 * straight.error - 0.005 else straight


def _step(piece: Piece, setup: Setup, chained: bool) -> Step:
    """A chained step takes what the one before it made, if that fits: a network finds its inputs in the caches."""
    module, inputs = piece
    # With an arena of its own, each layer would write to memory that is in no cache.
    run, own = runner(module, inputs, setup, arena=not chained)
    if not chained or len(own) != 1:
        return lambda _: run(own)
    shape, dtype = own[0].shape, own[0].dtype
    return lambda x: run([x] if getattr(x, "shape", None) == shape and x.dtype == dtype else own)


def time_pieces(
    pieces: Mapping[Any, Piece],
    paths: Callable[[random.Random], Sequence[Sequence[Hashable]]],
    networks: Sequence[tuple[Piece, Sequence[Hashable]]],
    setup: Setup,
    seconds: float,
) -> tuple[dict[Any, float], CostTable]:
    """The ms that each piece adds to a network, and a table with no terms yet, whose `fixed` is the rest.

    A piece that runs alone in a loop keeps its weights and its code in the caches, and is faster than in any network.
    So pieces are timed where they stand, in `paths` that between them hold all. The whole `networks`, each with the
    names of its pieces, run in the same rounds.
    """
    seconds, machine = check_number("seconds", seconds, 0, MAX_SECONDS), hardware(setup)
    steps = {name: _step(piece, setup, chained=True) for name, piece in pieces.items()}
    wholes: list[Chain] = [(None, [(at, _step(whole, setup, False))]) for at, (whole, _) in enumerate(networks)]

    def round_of(order: random.Random) -> list[Chain]:
        return [*wholes, *((None, [(name, steps[name]) for name in path]) for path in paths(order))]

    results = summarise(interleave(round_of, setup, seconds))
    if waits_for_host(wholes[0], setup):
        warn(
            f"at batch {setup.batch_size} the GPU waits for the host, so this table times launches and not layers. "
            "Measure with a larger batch: for the trainer, give --latency-table a table from zoo profile --batch-size."
        )
    totals, times = [results[at].ms for at in range(len(networks))], {name: results[name].ms for name in pieces}

    def layer_times() -> LayerTimes:
        return [[times[name] for name in names] or [_NO_TIME] for _, names in networks]

    call = call_cost(layer_times(), totals, min(times.values()))
    times = {name: ms - call for name, ms in times.items()}
    fit, spread = calibrate(layer_times(), totals), median(results[name].spread for name in pieces)
    about: dict[str, Any] = {"setup": setup, "hardware": machine, "error": fit.error, "spread": spread}
    times = {name: float(f"{fit.scale * ms + fit.per_layer:.6g}") for name, ms in times.items()}
    return times, CostTable("ms", fixed=fit.overhead, power=fit.power, origin="profile", **about)
