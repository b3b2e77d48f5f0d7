"""A search's costs: pricing the choices, setting the budget, and timing the network found."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from zoo.data import Data
from zoo.elastic import Costs, Elastic
from zoo.errors import InputError
from zoo.latency import Setup, measure, open_table, profile
from zoo.latency.setups import batch_for, hardware
from zoo.models.searchable import Searchable
from zoo.models.supernet import Supernet
from zoo.nas.custom import Custom
from zoo.settings import Settings, flag
from zoo.training.context import Context
from zoo.training.world import World
from zoo.util.console import Console

_BUDGET_SHARE = 0.4  # Of the way from the cheapest network to the costliest.
_FOR_REFERENCE = 0.2  # Seconds of timing, where no budget depends on the result.
NOISE = 0.05  # Of a measured time.


def _setup(settings: Settings, data: Data, world: World) -> Setup:
    device = "cpu" if settings.runtime == "onnxruntime" else world.device.type
    return Setup(device, settings.runtime or "torch", batch_for(device, data.image_size))


def _check_runtime(settings: Settings, measured: Setup | None) -> None:
    if settings.runtime and measured and measured.runtime != settings.runtime:
        raise InputError(
            f"--runtime is {settings.runtime}, but the table was measured in {measured.runtime}. "
            "Leave out one of --runtime and --latency-table."
        )


def _price_elastic(model: Elastic, settings: Settings, setup: Setup, saved: Any, console: Console) -> None:
    if saved:
        model.price(saved["costs"])
    elif settings.latency_table not in (None, "macs"):
        model.price(costs := Costs.load(str(settings.latency_table)))
        _check_runtime(settings, costs.setup)
    elif settings.latency_table or settings.target_macs:
        model.price(None)
    elif settings.runtime or model.latency_table is None:
        console.say(f"Measuring every candidate's latency here ({setup}) ...")
        model.price(setup)


def price(model: Searchable, settings: Settings, data: Data, world: World, saved: Any, console: Console) -> None:
    """Gives the choices their costs: a resumed run's, the table's, or those measured now."""
    setup = _setup(settings, data, world)
    if isinstance(model, Custom):
        if settings.latency_table is not None or settings.target_macs is not None:
            raise InputError("tables price the zoo's own blocks. Give your choices costs, or none to have them timed.")
        if saved:
            model.fixed_cost, rows = saved["costs"]
            for choice, row in zip(model.choices().values(), rows, strict=True):
                choice.costs = row
        elif not all(model.costs()):
            model.measure((data.channels, data.image_size, data.image_size), setup)
        return
    if isinstance(model, Elastic):
        _price_elastic(model, settings, setup, saved, console)
        return
    assert isinstance(model, Supernet)
    own = model.latency_table if settings.runtime is None else None  # A saved supernet's.
    given: Any = settings.latency_table or ("macs" if settings.target_macs else own)
    if saved or given:
        table = open_table(saved["costs"] if saved else given)
        _check_runtime(settings, table.setup)
        model.price(table)
        if note := table.note(model.space.layers(data.image_size, data.channels, len(data.classes))[0]):
            console.warn(note)
    else:
        console.say(f"Measuring every candidate's latency here ({setup}) ...")
        model.price(profile(model.space, data.image_size, data.channels, len(data.classes), setup))


def stored_costs(model: Any) -> Any:
    if isinstance(model, Custom):
        return model.fixed_cost, model.costs()
    return None if getattr(model, "latency_table", None) is None else model.latency_table.to_dict()


def set_budget(model: Searchable, settings: Settings) -> Settings:
    own, other = ("target_ms", "target_macs") if model.cost_unit == "ms" else ("target_macs", "target_ms")
    if getattr(settings, other) is not None:
        raise InputError(f"this table is in {model.cost_unit}, so the budget is {flag(own)}, not {flag(other)}")
    if (target := getattr(settings, own)) is None:
        cheapest, costliest = model.cost_range()
        exact = cheapest + _BUDGET_SHARE * (costliest - cheapest)
        target = rounded if cheapest <= (rounded := float(f"{exact:.3g}")) <= costliest else exact
    model.steer(target, settings.latency_loss or "budget", settings.latency_weight)
    chosen: dict[str, Any] = {own: target, "latency_loss": model.latency_loss, "latency_weight": model.latency_weight}
    return replace(settings, **chosen)


def _table_setup(supernet: Searchable, world: World) -> Setup | None:
    """How the supernet's table was measured, if this machine can measure in that way."""
    setup = getattr(getattr(supernet, "latency_table", None), "setup", None)
    if setup is not None and (kind := setup.device.partition(":")[0]) in ("cpu", world.device.type):
        with suppress(InputError):  # The table's runtime is not installed here.
            hardware(setup := Setup(kind, setup.runtime, setup.batch_size, setup.threads))
            return setup
    return None


def timed(context: Context, supernet: Searchable, network: nn.Module) -> tuple[float, str]:
    """Its ms on this machine, and how they were measured: as the supernet's table was, where that is possible."""
    data, world = context.data, context.world
    setup = _table_setup(supernet, world) or _setup(context.settings, data, world)
    brief = {} if checks_budget(supernet, world) else {"seconds": _FOR_REFERENCE}
    return measure(network, (data.channels, data.image_size, data.image_size), setup, **brief), str(setup)


def checks_budget(supernet: Searchable, world: World) -> bool:
    """Whether a time measured here can be held against the budget: the costs are this hardware's own milliseconds."""
    if isinstance(supernet, Custom):
        return supernet.is_timed
    if (setup := _table_setup(supernet, world)) is None:
        return False
    here, there = hardware(setup), vars(supernet)["latency_table"].hardware
    return all(here.get(part) == there.get(part) for part in ("cpu", "gpu"))


def overrun(measured: float, predicted: float, budget: float) -> str | None:
    """A sentence, if a network is over its budget by more than the noise of timing."""
    if measured <= budget * (1 + NOISE):
        return None
    return (
        f"the network takes {measured:.4g} ms, {measured / budget - 1:.0%} over its budget of {budget:g}. The table "
        "predicts it badly, or this machine is busier than when the table was measured. If it is not busy, "
        f"ask for --target-ms {budget * predicted / measured:.3g}."
    )
