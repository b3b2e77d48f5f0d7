"""Times a routed model in pieces: each run of calls that depends on the same gates is cut out and timed as a module."""

import random
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor, nn

from router.tensors import map_tensors, tensors_in
from zoo.costs.allocator import Term
from zoo.costs.calibration import Piece, time_pieces
from zoo.costs.probe import Probe, Run, Work
from zoo.costs.setups import Setup
from zoo.costs.survey import Gates, Picks, Survey
from zoo.costs.table import CostTable, Route
from zoo.costs.tape import Replay, as_positional

CALIBRATION_NETWORKS = 12


def _cut_out(run: Run, work: list[Work], later: list[Work]) -> Piece:
    calls, inputs, made = [], dict[int, Tensor](), dict[int, Tensor]()
    for _, call, _, _ in work:
        inputs |= {id(x): x for x in tensors_in(call[1:3]) if id(x) in run.varying and id(x) not in made}
        made |= {id(y): y for y in tensors_in(call.result)}
        extracted: Any = getattr(call.function, "extracted", None)
        calls.append(call._replace(function=extracted()) if extracted else call)
    if len(calls) == 1 and isinstance(calls[0].function, nn.Module):
        return as_positional(calls[0].function, *calls[0][1:3])
    wanted = [y for y in tensors_in([run.output, *(each.call[1:3] for each in later)]) if id(y) in made]
    return Replay(calls, [*inputs.values()], wanted or tensors_in(calls[-1].result)).eval(), [*inputs.values()]


def graded_routes(by_size: dict[str, list[int]], count: int) -> list[Picks]:
    """From the smallest route to the largest: alike ones could not tell a cost for each layer from a constant."""
    draws = random.Random("calibration")

    def near(centre: float, order: list[int]) -> int:
        place = draws.gauss(centre, 0.3) if 0 < centre < 1 else centre
        return order[min(len(order) - 1, max(0, int(place * len(order))))]

    return [{gate: near(centre, order) for gate, order in by_size.items()} for centre in np.linspace(0, 1, count)]


def time_routes(
    probe: Probe, survey: Survey, network_of: Callable[[Route], nn.Module], setup: Setup, seconds: float
) -> CostTable:
    pieces: dict[Hashable, Piece] = {}
    paths: list[list[Hashable]] = []  # Of the routes that brought a new piece.

    def keys_of(route: Picks) -> list[tuple[Gates, Hashable]]:
        run, keys, done, known = probe.run(route), list[tuple[Gates, Hashable]](), 0, len(pieces)
        for gates, group in groupby(run.work, lambda work: survey.depends.get(work.site, ())):
            done += len(work := list(group))
            if (key := tuple(each.signature for each in work)) not in pieces:
                pieces[key] = _cut_out(run, work, run.work[done:])
            keys.append((gates, key))
        paths.extend([[key for _, key in keys]] * (len(pieces) > known))
        return keys

    graded = graded_routes({gate: probe.gates[gate].by_size() for gate in survey.options}, CALIBRATION_NETWORKS)
    tried = [(route, keys_of(route)) for route in [*survey.cover(), *graded]]
    wholes = [
        (as_positional(network_of(route).eval(), *map_tensors(Tensor.clone, probe.example)), [key for _, key in keys])
        for route, keys in tried[-len(graded) :]
    ]
    times, table = time_pieces(pieces, lambda _: paths, wholes, setup, seconds)
    terms = []
    for gates in dict.fromkeys(gates for _, keys in tried for gates, _ in keys):
        totals, counts = np.zeros((2, *(survey.options[gate] for gate in gates), 1))
        for route, keys in tried:
            totals[cell := tuple(route[gate] for gate in gates)] += sum(times[key] for own, key in keys if own == gates)
            counts[cell] += 1
        terms.append(Term(gates, (totals / counts)[..., 0]))
    return replace(table, options=survey.options, terms=terms)
