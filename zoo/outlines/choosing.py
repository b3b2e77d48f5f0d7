"""Chooses an outline and its size on the user's data.

Outlines that differ from the usual one in one factor are scaled to the budget and raced, thinned so that each trial is
short. The changes that helped are then tried together, and the best few are raced for longer.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from zoo.costs import Budget
from zoo.errors import InputError
from zoo.models.convnet import Layout
from zoo.outlines.halving import Entrant, Standings
from zoo.outlines.outline import Outline
from zoo.outlines.scaling import SCALES, Scaler
from zoo.outlines.trials import Build, Track
from zoo.training.world import World

_FINALISTS = 3
_THINNEST, _MOST_THINNED = 8, 3  # A trial's first stage is this wide, or this many times narrower than the network's.
# The prior against each change from the usual outline. A flatten head learns first, and so flatters a short trial.
_CHANGE, _FLAT = 0.02, 0.04
_DOUBLING = 0.04  # The share of the loss that twice the latency must remove, or the curve has passed its knee.
_KNEE_STEP = 1.8  # Between the widths of the sizes that are tried.


@dataclass
class Choice:
    """The network to search inside, and how it was chosen. `flip` and `turn` are None if no trial could tell."""

    outline: Outline
    layout: Layout
    cost: float
    budget: Budget
    decided_by: str = "prior"
    flip: bool | None = None
    turn: bool | None = None
    learnt: bool | None = None
    tried: list[dict[str, Any]] = field(default_factory=list)
    sizes: list[dict[str, Any]] = field(default_factory=list)


class Chooser:
    """Races outlines. Only the first rank times anything, and tells the others."""

    _track: Track

    def __init__(self, world: World, scaler: Scaler) -> None:
        self._on_first, self._scaler, self._side = world.broadcast_from_rank0, scaler, scaler.side
        self._usual = Outline.usual(scaler.side)
        self._sized: dict[Entrant, tuple[Outline, float]] = {}
        # With no budget, the largest size tried: more images, and larger ones, can use a wider network.
        self._largest = min(64, max(16, 20 * (scaler.images / 8000) ** (1 / 3) * (1.5 if scaler.side > 64 else 1)))

    def _cost(self, outline: Outline, scale: float) -> float:
        return self._on_first(lambda: self._scaler.cost(outline, scale))

    def _enter(self, outlines: list[Outline], budget: float) -> list[Entrant]:
        """Those that fit the budget, each at its largest."""
        entrants = []
        for outline, scale in self._on_first(lambda: self._scaler.fit(outlines, budget)).items():
            prior = -_CHANGE * outline.changes(self._usual) - _FLAT * (outline.head == "flat")
            entrants.append(entrant := Entrant(outline.describe(self._side), self._cost(outline, scale), prior))
            self._sized[entrant] = outline, scale
        return entrants

    def _starters(self, budget: Budget) -> list[Entrant]:
        """The usual outline and its neighbours. Under a budget too small for it, a leaner one takes its place."""
        lean = [Outline(stem="s", later="s", halvings=count) for count in range(max(1, self._side.bit_length() - 3))]
        for self._usual in [self._usual, *lean]:  # noqa: B020
            if entrants := self._enter([self._usual], budget.amount):
                others = self._usual.neighbours(self._side) if self._track.informs else []
                return entrants + self._enter(others, budget.amount)
        least = Budget(self._cost(lean[-1], SCALES[0]) * 1.05, budget.unit)
        raise InputError(f"a budget of {budget} is below the cheapest network, which needs about {least.shown:.3g}")

    def _builds(self, entrants: list[Entrant], thinned: float) -> dict[Entrant, Build]:
        layouts = {e: outline.layout(self._side, scale, thinned) for e, (outline, scale) in self._sized.items()}
        return {entrant: partial(self._scaler.network, layouts[entrant]) for entrant in entrants}

    def _race(self, entrants: list[Entrant], budget: float) -> Standings:
        usual = entrants[0]
        thinned = min(1, max(_THINNEST / self._sized[usual][1], 1 / _MOST_THINNED))
        self._track.run(self._builds(entrants, thinned), 0)
        standings = Standings(entrants)
        helped = [self._sized[entrant][0] for entrant in standings.ranking if standings.leads(entrant, usual)]
        together = self._usual.combined(helped)
        if together.changes(self._usual) > 1 and (more := self._enter([together], budget)):
            self._track.run(self._builds(more, thinned), 0)
            standings = Standings(entrants + more)
        if len(finalists := standings.survivors(_FINALISTS)) == 1:
            return standings
        self._track.run(self._builds(finalists, thinned), 1)
        return Standings(finalists)

    def _knee(self, outline: Outline) -> tuple[float, list[dict[str, Any]]]:
        """The scale at which a larger network stops paying for its latency, and the sizes that were tried."""
        layouts = {outline.layout(self._side, s := self._largest / _KNEE_STEP**step): s for step in (2, 1, 0)}
        if not self._track.informs:
            return self._largest / _KNEE_STEP, []
        costs = self._on_first(lambda: self._scaler.costs(list(layouts)))
        sizes = {Entrant(str(net), c, -_DOUBLING * math.log2(c)): net for net, c in zip(layouts, costs, strict=True)}
        self._track.run({entrant: partial(self._scaler.network, net) for entrant, net in sizes.items()}, 1)
        standings = Standings(list(sizes))
        best = standings.ranking[0] if standings.informed else standings.favourite
        return layouts[sizes[best]], [size.row(self._scaler.unit, size is best) for size in sizes]

    def typical(self, budget: Budget | None) -> Layout:
        """Collective. A network of about the winner's size."""
        fitted = self._on_first(lambda: self._scaler.fit([self._usual], budget.amount)) if budget else {}
        return self._usual.layout(self._side, fitted.get(self._usual, SCALES[0] if budget else self._largest))

    def choose(self, track: Track, budget: Budget | None) -> Choice:
        """Collective. With no budget, the outlines are compared at a usual size, and the winner's knee sets one."""
        self._track = track
        compared = budget or Budget(1.05 * self._cost(self._usual, self._largest / 1.25), self._scaler.unit)
        entrants = self._starters(compared)
        standings = self._race(entrants, compared.amount) if self._track.informs else None
        winner = standings.winner() if standings else entrants[0]
        (outline, scale), sizes = self._sized[winner], list[dict[str, Any]]()
        if budget:
            scale = self._on_first(lambda: self._scaler.refit(outline, scale, compared.amount))
        else:
            scale, sizes = self._knee(outline)
            budget = Budget(self._scaler.budget_for(self._cost(outline, scale)), self._scaler.unit)
        choice = Choice(outline, outline.layout(self._side, scale), self._cost(outline, scale), budget, sizes=sizes)
        if standings:
            choice.decided_by, choice.learnt = standings.decided_by(), standings.informed
            choice.flip = standings.symmetric() if self._track.tests_flips else None
            choice.turn = standings.turnable()
            choice.tried = [entrant.row(budget.unit, entrant is winner) for entrant in self._sized]
        return choice
