"""Finds the routes of most merit for their cost, exactly, by dynamic programming over the gates.

Gates are decided one at a time. A partial route is dropped if another is no costlier and has as much merit, and both
agree on the open gates: those that share a term with a gate that is still to come.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

MAX_PARTIAL_ROUTES = 100_000


class Term(NamedTuple):
    """A part of a network's cost. `costs` has one axis for each of `gates`, and one entry for each of its options."""

    gates: tuple[str, ...]
    costs: np.ndarray


class Stage(NamedTuple):
    """The decision of one gate: the terms that it completes, by index, and the gates that are open after it."""

    gate: str
    terms: list[int]
    open: list[str]


def plan(options: Mapping[str, int], terms: Sequence[Term]) -> list[Stage]:
    """An order of the gates that keeps few of them open at once."""
    waiting = {gate: set[str]() for gate in [*(gate for term in terms for gate in term.gates), *options]}
    for term in terms:
        for gate in term.gates:
            waiting[gate] |= set(term.gates) - {gate}
    left, opened, stages = list(waiting), list[str](), []

    def open_after(gate: str) -> list[str]:
        return [other for other in [*opened, gate] if waiting[other] - {gate}]

    while left:
        near = [gate for gate in left if any(gate in waiting[other] for other in opened)] or left[:1]
        gate = min(near, key=lambda gate: math.prod(options[other] for other in open_after(gate)))
        known = {*opened, gate}
        complete = [index for index, term in enumerate(terms) if gate in term.gates and known.issuperset(term.gates)]
        opened = open_after(gate)
        stages.append(Stage(gate, complete, opened))
        left.remove(gate)
        for others in waiting.values():
            others.discard(gate)
    return stages


def _unbeaten(state: np.ndarray, spent: np.ndarray, merit: np.ndarray) -> np.ndarray:
    """The indices of the partial routes that no other of the same state beats, by state and then by cost."""
    order = np.lexsort((-merit, spent, state))
    # Ranks, so that one running maximum serves all states, with no rounding.
    score = (np.unique(merit, return_inverse=True)[1] + state * len(merit))[order]
    kept = order[np.r_[True, score[1:] > np.maximum.accumulate(score)[:-1]]]
    if len(kept) > MAX_PARTIAL_ROUTES:
        warnings.warn(f"over {MAX_PARTIAL_ROUTES:,} routes nearly tie: the one found may not be the best", stacklevel=2)
        cheapest = np.unique(state[kept], return_index=True)[1]
        cheapest = cheapest[np.argsort(spent[kept][cheapest])[:MAX_PARTIAL_ROUTES]]
        kept = kept[np.union1d(cheapest, np.linspace(0, len(kept) - 1, MAX_PARTIAL_ROUTES).astype(int))]
    return kept


def pareto_routes(
    stages: Sequence[Stage], terms: Sequence[Term], merits: Mapping[str, np.ndarray], limit: float = math.inf
) -> np.ndarray:
    """The Pareto front among the routes whose terms sum to at most `limit`, cheapest first.

    A row is a route, with a column for each stage. An option whose merit is -inf is never taken.
    """
    spent = np.array([sum(float(term.costs) for term in terms if not term.gates)], float)
    merit, picks, trail = np.zeros(1), dict[str, np.ndarray](), []
    least = [sum(terms[index].costs.min() for index in stage.terms) for stage in stages]
    for at, stage in enumerate(stages):
        allowed = np.flatnonzero(merits[stage.gate] > -math.inf)
        parent, pick = np.repeat(np.arange(len(spent)), len(allowed)), np.tile(allowed, len(spent))
        picks = {gate: column[parent] for gate, column in picks.items()} | {stage.gate: pick}
        spent, merit = spent[parent], merit[parent] + merits[stage.gate][pick]
        for term in (terms[index] for index in stage.terms):
            spent = spent + term.costs[tuple(picks[gate] for gate in term.gates)]
        fits = np.flatnonzero(spent + sum(least[at + 1 :]) <= limit)
        if not len(fits):
            return np.zeros((0, len(stages)), int)
        state = np.zeros(len(fits), int)
        for gate in stage.open:
            state = np.unique(state * len(merits[gate]) + picks[gate][fits], return_inverse=True)[1]
        kept = fits[_unbeaten(state, spent[fits], merit[fits])]
        spent, merit, picks = spent[kept], merit[kept], {gate: picks[gate][kept] for gate in stage.open}
        trail.append((parent[kept], pick[kept]))
    routes, rows = np.zeros((len(spent), len(stages)), np.int32), np.arange(len(spent))
    for at, (parent, pick) in reversed(list(enumerate(trail))):
        routes[:, at], rows = pick[rows], parent[rows]
    return routes
