"""Prices a supernet as the trainer's flags ask, and times the network that a search found."""

import random
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from zoo.costs import Budget, Route, Setup, measure_modules
from zoo.costs.setups import batch_for, hardware
from zoo.costs.tape import as_positional
from zoo.errors import InputError
from zoo.extraction.recalibration import arguments
from zoo.supernets.base import Supernet
from zoo.util.console import warn

NOISE = 0.05  # Of a measured time.
_REFERENCES = 3
_TRIMS = 4
_CHECK, _FOR_REFERENCE = 1.0, 0.2  # Seconds of timing, where a budget depends on the result and where none does.


class Timing(NamedTuple):
    """A network's ms, how they were measured, and whether the supernet's costs are this hardware's own such ms."""

    ms: float
    setup: str
    checks_budget: bool


def setup_for(side: int, device: str, runtime: str | None) -> Setup:
    """How to time a network for a job on this type of device. On the CPU it is deployed in ONNX Runtime by default."""
    runtime = runtime or ("onnxruntime" if device == "cpu" else "torch")
    device = "cpu" if runtime == "onnxruntime" else device
    return Setup(device, runtime, batch_for(device, side))  # type: ignore[arg-type]


def _side(supernet: Supernet) -> int:
    return max(supernet.input_size[1:], default=224)


def price_search(
    supernet: Supernet,
    table: Any = None,
    macs: bool = False,
    runtime: str | None = None,
    device: str = "cpu",
    say: Callable[[str], None] = print,
) -> None:
    """Takes `table`, or counts `macs`, or measures here. With no `runtime`, a supernet that has times keeps them."""
    if table is not None or macs:
        supernet.price(table)
        if runtime and (setup := supernet.cost_table.setup) and setup.runtime != runtime:
            raise InputError(
                f"--runtime is {runtime}, but the table was measured in {setup.runtime}. "
                "Leave out one of --runtime and --latency-table."
            )
    elif (runtime or supernet.cost_table.unit != "ms") and supernet.cost_table.origin != "given":
        setup = setup_for(_side(supernet), device, runtime)
        say(f"Measuring every candidate's latency here ({setup}) ...")
        try:
            supernet.price(setup)
        except InputError as error:
            if runtime or setup.runtime == "torch":
                raise
            say(f"ONNX Runtime cannot run it ({error}), so it is timed in PyTorch.")
            supernet.price(replace(setup, runtime="torch"))
    if supernet.cost_table.note:
        warn(supernet.cost_table.note)


def _own_setup(supernet: Supernet, device: str) -> Setup | None:
    """How the supernet's table was measured, if this job can measure in that way."""
    if (setup := supernet.cost_table.setup) and (kind := setup.device.partition(":")[0]) in ("cpu", device):
        return replace(setup, device=kind)
    return None


def checks_budget(supernet: Supernet, device: str = "cpu") -> bool:
    setup, there = _own_setup(supernet, device), supernet.cost_table.hardware
    return setup is not None and all(hardware(setup).get(part) == there.get(part) for part in ("cpu", "gpu"))


def timed(supernet: Supernet, network: nn.Module, device: str = "cpu", runtime: str | None = None) -> Timing:
    """Times one of the supernet's networks on this machine: as its table was timed, where that is possible."""
    setup, checks = (
        _own_setup(supernet, device) or setup_for(_side(supernet), device, runtime or "torch"),  # Runs any model.
        checks_budget(supernet, device),
    )
    piece = as_positional(network, *arguments(supernet.example(setup.batch_size)))
    (ms,) = measure_modules([piece], setup, seconds=_CHECK if checks else _FOR_REFERENCE)
    return Timing(ms, str(setup), checks)


def steady_ms(supernet: Supernet, route: Route, device: str) -> float:
    """A route's measured ms, at the speed that this machine had when the table was made.

    A shared machine can be half as fast a minute later. So the network is timed in turn with some whose costs the
    table has right: the shortlist's, or on average random ones, since it was calibrated on such.
    """
    table, draw, setup = supernet.cost_table, random.Random(0), _own_setup(supernet, device)
    assert setup is not None
    drawn = [{name: draw.randrange(count) for name, count in table.options.items()} for _ in range(_REFERENCES)]
    references, example = supernet.shortlist() or drawn, arguments(supernet.example(setup.batch_size))
    pieces = [as_positional(supernet.subnet(each), *example) for each in (route, *references)]
    ms, *others = measure_modules(pieces, setup, seconds=_CHECK)
    return ms * statistics.median(table(each) / taken for each, taken in zip(references, others, strict=True))


def trimmed(
    supernet: Supernet, route: Route, budget: float, ms_of: Callable[[Route], float], say: Callable[[str], None]
) -> Route:
    """A route within `budget` ms. While one is too slow, the next is the best that is predicted so much faster."""
    table = supernet.cost_table
    for _ in range(_TRIMS):
        if (ms := ms_of(route)) <= budget:
            break
        cheaper, aim = route, table(route) * (1 - NOISE / 2) * budget / ms
        with suppress(InputError):  # Frozen choices may allow nothing cheaper.
            cheaper = supernet.best_route(Budget(max(table.range()[0], aim), "ms"))
        if cheaper == route:
            break
        say(f"The network found takes {ms:.4g} ms, over its budget of {budget:g}, so it is trimmed.")
        route = cheaper
    return route


def overrun(measured: float, predicted: float, budget: float) -> str | None:
    """A sentence, if a network is over its budget by more than the noise of timing."""
    if measured <= budget * (1 + NOISE):
        return None
    return (
        f"the network takes {measured:.4g} ms, {measured / budget - 1:.0%} over its budget of {budget:g}. The table "
        "predicts it badly, or this machine is busier than when the table was measured. If it is not busy, "
        f"ask for --target-ms {budget * predicted / measured:.3g}."
    )
