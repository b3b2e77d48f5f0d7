"""Finds out which gates each part of a model depends on, by trying routes, and tabulates that part over them.

A part starts with the gates around it. When two routes agree on those and the part still differs, bisecting between
the routes finds a gate that it also depends on. So a model whose costs add up takes about as many forwards as a gate
has options, and a width times a depth takes one for each pair.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from zoo.costs.allocator import Term
from zoo.costs.probe import Site

Picks = dict[str, int]
Gates = tuple[str, ...]
_CHECKS = 3  # Random routes that must bring no surprise, where all seems to add up.
_CHECKS_IF_TANGLED = 24


class Survey:
    """`observe(route)` describes each site that runs on a route. `depends` then has each site's gates.

    A site whose gates have more than `limit` combinations is `wide`, and is not explored further. `tangled` says that
    the costs may not follow the nesting of the gates, so that only the routes tried are certain.
    """

    def __init__(
        self,
        options: Mapping[str, int],
        largest: Picks,
        observe: Callable[[Picks], Mapping[Site, Any]],
        limit: int,
        tangled: bool,
    ) -> None:
        self.options, self.largest, self.tangled = dict(options), largest, tangled
        self.depends: dict[Site, Gates] = {}
        self._observe, self._limit, self._draws = observe, limit, random.Random(0)
        self._seen: dict[tuple[int, ...], tuple[Picks, Mapping[Site, Any]]] = {}
        self.look(largest)
        if not tangled:
            self._explore(_CHECKS)
        if self.tangled:
            for gate, count in options.items():
                for pick in range(count):
                    self.look(largest | {gate: pick})
            self._explore(_CHECKS_IF_TANGLED)

    def look(self, route: Picks) -> Mapping[Site, Any]:
        if (key := tuple(route[gate] for gate in self.options)) not in self._seen:
            self._seen[key] = route, self._observe(route)
            for site in self._seen[key][1]:
                self.depends.setdefault(site, self._ordered(site.gates))
        return self._seen[key][1]

    def _ordered(self, gates: Iterable[str]) -> Gates:
        return tuple(sorted({*gates} & self.options.keys()))

    def is_wide(self, gates: Gates) -> bool:
        return len(gates) > 1 and math.prod(self.options[gate] for gate in gates) > self._limit

    def _explore(self, checks: int) -> None:
        """Goes on until every combination that matters has been seen, and `checks` more routes have taught nothing."""
        while True:
            self._settle()
            known = dict(self.depends)
            for route in [*self.cover(route for route, _ in self._seen.values()), *map(self.draw, [{}] * checks)]:
                self.look(route)
            self._settle()
            if self.depends == known:
                return

    def draw(self, partial: Picks) -> Picks:
        return {gate: partial.get(gate, self._draws.randrange(count)) for gate, count in self.options.items()}

    def cover(self, done: Iterable[Picks] = ()) -> Iterator[Picks]:
        """Few routes that, with those `done`, hold every combination of each site's gates."""
        groups = dict.fromkeys([*self.depends.values(), *((gate,) for gate in self.options)])
        missing = {
            gates: dict.fromkeys(itertools.product(*(range(self.options[gate]) for gate in gates)))
            for gates in sorted(groups, key=len, reverse=True)
            if not self.is_wide(gates)
        }

        def strike(route: Picks) -> Picks:
            for gates, cells in missing.items():
                cells.pop(tuple(route[gate] for gate in gates), None)
            return route

        list(map(strike, done))
        while any(missing.values()):
            route: Picks = {}
            for gates, cells in missing.items():
                fitting = (
                    cell for cell in cells if all(route.get(g, p) == p for g, p in zip(gates, cell, strict=True))
                )
                route |= zip(gates, next(fitting, ()), strict=False)
            yield strike(self.draw(route))

    def _settle(self) -> None:
        """Adds gates to sites until no two routes that were seen contradict each other."""
        count = 0
        while count != (count := len(self._seen)):
            for site in list(self.depends):
                while not self.is_wide(self.depends[site]) and (pair := self._contradiction(site)):
                    self.depends[site] = self._ordered([*self.depends[site], self._culprit(site, *pair)])
                    self.tangled = True

    def _contradiction(self, site: Site) -> tuple[Picks, Picks] | None:
        first: dict[tuple[int, ...], tuple[Picks, Any]] = {}
        for route, sites in self._seen.values():
            earlier, value = first.setdefault(tuple(route[g] for g in self.depends[site]), (route, sites.get(site)))
            if value != sites.get(site):
                return earlier, route
        return None

    def _culprit(self, site: Site, one: Picks, other: Picks) -> str:
        while len(differing := [gate for gate in one if one[gate] != other[gate]]) > 1:
            middle = one | {gate: other[gate] for gate in differing[: len(differing) // 2]}
            one, other = (middle, other) if self.look(middle).get(site) == self.look(one).get(site) else (one, middle)
        return differing[0]

    def terms(self, amount: Callable[[Any], float]) -> list[Term]:
        """The sites' amounts as terms. A wide site is taken to add up, as it does around the largest route."""
        groups = defaultdict(list)
        for site, gates in self.depends.items():
            groups[gates].append(site)

        def total(gates: Gates, sites: Mapping[Site, Any]) -> float:
            return sum(amount(sites[site]) for site in groups[gates] if site in sites)

        terms = []
        for gates in groups:
            if not self.is_wide(gates):
                terms.append(Term(gates, costs := np.zeros([self.options[gate] for gate in gates])))
                for route, sites in self._seen.values():
                    costs[tuple(route[gate] for gate in gates)] = total(gates, sites)
                continue
            terms.append(Term((), np.array(most := total(gates, self.look(self.largest)))))
            for gate in self.options:  # Not all of its gates were found.
                row = [total(gates, self.look(self.largest | {gate: pick})) for pick in range(self.options[gate])]
                terms.append(Term((gate,), np.array(row) - most))
        return [term for term in terms if term.costs.any()]
