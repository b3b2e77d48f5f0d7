"""`price`: the cost table of any routed model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from router import Choice, Skip, Value
from router.gate_base import BaseGate, named_gates
from router.tensors import tensors_in
from zoo.costs.budget import Unit, check_unit
from zoo.costs.measuring import private_randomness
from zoo.costs.probe import Probe, Site
from zoo.costs.segments import time_routes
from zoo.costs.setups import Setup, usable_device
from zoo.costs.survey import Picks, Survey
from zoo.costs.table import CostTable, Route
from zoo.errors import InputError
from zoo.extraction.copying import Copier, copy_of, unwrapped
from zoo.extraction.fixing import fix_gates, has_subnets

Gates = Mapping[str, BaseGate]
PRICING_SECONDS = 6.0
MAX_COUNTED = 1024  # Combinations of the gates that one layer depends on. Each takes a forward.
MAX_TIMED = 512


def _largest(gates: Gates) -> Picks:
    return {name: gate.by_size()[-1] for name, gate in gates.items()}


def _survey(gates: Gates, observe: Callable[[Picks], Mapping[Site, Any]], limit: int) -> Survey:
    tangled = not all(isinstance(gate, Choice | Skip) for gate in gates.values())
    return Survey({name: gate.num_branches for name, gate in gates.items()}, _largest(gates), observe, limit, tangled)


def _macs(probe: Probe, route: Picks) -> dict[Site, tuple[int, str]]:
    """Each site's MACs. The shapes beside them show when a gate changes the layers after it."""
    run, macs = probe.run(route), Counter[Site]()
    for work in run.work:
        macs[work.site] += work.macs
    return {site: (macs[site], run.shapes[site]) for site in [*run.shapes, *+macs]}


def _parameters(probe: Probe, route: Picks) -> dict[Site, tuple[int, str]]:
    """Those of the extracted network. Where a `Value` slices or idles one, only that share of it."""
    copier = Copier(probe.model, share_weights=True)
    network, gates = fix_gates(probe.model, route, copier), {name: probe.gates[name] for name in route}
    names = {id(copier.made_from(weight)): name for name, weight in probe.model.named_parameters()}
    values = {name: gate for name, gate in gates.items() if isinstance(gate, Value)}
    read, most = (probe.run(each).read if values else {} for each in (route, route | _largest(values)))
    sites = {}
    for name, weight in network.named_parameters():
        name = names.get(id(weight), name)
        share = read.get(name, 0) / most[name] if most.get(name) else 1
        around = tuple(gate for gate in gates if not gate or name.startswith(f"{gate}."))
        sites[Site(around, name)] = round(weight.numel() * min(1, share)), ""
    return sites


def _remembered(count: Callable[[Picks], float], gates: Gates) -> Callable[[Route], float]:
    cached = lru_cache(1 << 16)(lambda *picks: float(count(dict(zip(gates, picks, strict=True)))))
    return lambda route: cached(*(int(route[name]) for name in gates))


def count_costs(model: nn.Module, example: Any, unit: Unit, gates: Gates) -> CostTable:
    """In MACs or parameters. The model's other gates do as in eval mode."""
    observe = partial(_macs if unit == "macs" else _parameters, Probe(model, example))
    survey = _survey(gates, observe, MAX_COUNTED)

    exact = (
        _remembered(lambda route: sum(amount for amount, _ in observe(route).values()), gates)
        if survey.tangled
        else None
    )
    return CostTable(unit, survey.options, survey.terms(lambda value: value[0]), count=exact)


def time_costs(
    model: nn.Module, example: Any, setup: Setup, seconds: float, gates: Gates, network_of: Callable[[Route], nn.Module]
) -> CostTable:
    """In ms. The model is on the setup's device. `network_of` gives the whole networks that calibrate the table."""
    probe = Probe(model, example)

    def observe(route: Picks) -> dict[Site, Any]:
        run, signatures = probe.run(route), defaultdict[Site, list[Hashable]](list)
        for work in run.work:
            signatures[work.site].append(work.signature)
        return {site: (signatures[site], run.shapes[site]) for site in [*run.shapes, *signatures]}

    survey = _survey(gates, observe, MAX_TIMED)
    for wide in filter(survey.is_wide, survey.depends.values()):
        raise InputError(
            f"one layer's time depends on the gates {', '.join(wide)}, which have more than the {MAX_TIMED} "
            'combinations that can be timed. Give them fewer options, or price the model with unit="macs"'
        )
    return time_routes(probe, survey, network_of, setup, seconds)


def price(
    model: nn.Module, example: Any, unit: Unit = "macs", runtime: Any = "torch", *, seconds: float = PRICING_SECONDS
) -> CostTable:
    """The cost of every route of a routed model, in eval mode. The model is left as it was.

    It covers `Choice`, `Skip`, `Gate` and `Value`, however they are nested, and costs that do not add up.

    Args:
        model: attached or not, and wrapped or not.
        example: one input: a tensor, a tuple of arguments or a dict of keywords. Costs are for all of its batch.
        unit: "macs" for the multiply-adds of convolutions and matrix products, counted singly; "parameters"; or
            "ms", measured here on one thread. Each rank measures other times: `Searcher` takes the first rank's.
        runtime: where "ms" are measured: "torch", on the model's device, or "onnxruntime", on the CPU.
        seconds: the least time to spend measuring.
    """
    model, unit = unwrapped(model), check_unit(unit)
    gates, batch = named_gates(model), next((len(tensor) for tensor in tensors_in(example) if tensor.ndim), 1)
    device = "cpu" if runtime == "onnxruntime" else str(next(model.parameters(), torch.empty(0)).device)
    setup = Setup(device if unit == "ms" else "cpu", runtime, batch if unit == "ms" else 1)
    if has_subnets(model):
        return _of_supernet(model, example, unit, setup, seconds)
    if unit != "ms":
        return count_costs(model, example, unit, gates)
    model = copy_of(model).cpu() if runtime == "onnxruntime" else model
    return time_costs(model, example, setup, seconds, gates, lambda route: fix_gates(model, route, Copier(model, True)))


def _of_supernet(supernet: Any, example: Any, unit: Unit, setup: Setup, seconds: float) -> CostTable:
    """What counts is its subnets, which may be cheaper than the supernet is on their routes."""
    gates, shape = named_gates(supernet), getattr(example, "shape", None)
    with private_randomness(usable_device(setup)):
        if hasattr(supernet, "costs_for") and (known := supernet.costs_for(tuple(shape or ()), unit, setup, seconds)):
            return known
        if shape == (setup.batch_size, *supernet.input_size) and unit != "parameters" and gates == supernet.gates():
            return supernet.time_costs(setup, seconds) if unit == "ms" else supernet.count_costs()
    if unit == "ms":
        twin = copy_of(supernet).to(setup.device)
        return time_costs(twin, example, setup, seconds, gates, twin.subnet)
    table = count_costs(supernet, example, unit, gates)
    return replace(
        table, count=_remembered(lambda route: count_costs(supernet.subnet(route), example, unit, {})({}), gates)
    )
