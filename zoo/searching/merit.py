"""Each option's merit: what comparisons have proved of it, and what its size promises.

A short search cannot tell apart networks whose losses differ by less than its noise, and there favours those that learn
first. So only differences beyond the noise count, and a prior decides the rest. Both are in units of that noise: the
more precise the measurements, the less the prior weighs.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zoo.searching.space import Route, Rows, SearchSpace

_UNIT = 3.0  # A merit of 1, in standard deviations of one loss's noise. A typical largest option's prior is 1.
_OPTIONAL = 0.5  # Of that, where the layer can be left out: the signal then has another way through.
_RIDGE = 0.1
_PRECISION = 1e-6  # Of a loss in float32, as a share of it.
_LEAST_FREEDOM = 8  # Residual degrees of freedom. With fewer, the noise is unknown.
MAX_LOSSES = 512  # The newest count. They bound the size of the fit, whatever the size of the space.

Comparison = list[tuple[Route, float]]  # Different routes, each with its loss on the same batch.


class Fit(NamedTuple):
    """What comparisons say: each option's `estimate`, and the part of it that is `proved`. A merit of 1 is a loss of
    `unit`, which is 0 while the noise is unknown.
    """

    estimate: Rows
    proved: Rows
    unit: float


def prior_merits(sizes: Mapping[str, Sequence[float] | np.ndarray]) -> Rows:
    """The square root of what an option computes beyond its gate's smallest: more helps, by less and less."""
    extras = {name: np.array(row, float) - min(row) for name, row in sizes.items()}
    typical = float(np.mean([row.max() for row in extras.values()])) or 1.0
    return {name: (1.0 if min(sizes[name]) > 0 else _OPTIONAL) * np.sqrt(row / typical) for name, row in extras.items()}


def newest(comparisons: Sequence[Comparison]) -> list[Comparison]:
    counts = np.cumsum([len(comparison) for comparison in reversed(comparisons)])
    return list(comparisons[-max(1, int(np.sum(counts <= MAX_LOSSES))) :])


def fit(comparisons: Sequence[Comparison], space: SearchSpace, least_freedom: float = _LEAST_FREEDOM) -> Fit:
    """Fits loss = the batch's own + a term for the option of each gate that ran, by ridge regression.

    A merit is relative to its gate's most compared option. It is proved as far as it exceeds sqrt(2 ln n) standard
    errors, which n estimates of nothing are unlikely to reach.
    """
    if not comparisons:
        return Fit(space.zeros(), space.zeros(), 0.0)
    ends = np.cumsum([len(row) for row in space.start.values()])
    columns = {name: slice(end - len(row), end) for (name, row), end in zip(space.start.items(), ends, strict=True)}
    routes = [route for comparison in comparisons for route, _ in comparison]
    onehots, losses = np.zeros((len(routes), ends[-1])), np.array([x for each in comparisons for _, x in each])
    for name, own in columns.items():
        ran = [at for at, route in enumerate(routes) if not space.holders[name] or space.runs(name, route)]
        onehots[ran, [own.start + routes[at][name] for at in ran]] = 1
    cuts = np.cumsum([len(comparison) for comparison in comparisons])[:-1]
    design, gains = (np.concatenate([part - part.mean(0) for part in np.split(x, cuts)]) for x in (onehots, -losses))
    if design.shape[1] < len(design):  # The same solution, from the smaller system.
        solver = np.linalg.solve(design.T @ design + _RIDGE * np.eye(design.shape[1]), design.T)
    else:
        solver = np.linalg.solve(design @ design.T + _RIDGE * np.eye(len(design)), design).T
    if (freedom := len(design) - len(comparisons) - np.sum(design * solver.T)) < least_freedom:
        return Fit(space.zeros(), space.zeros(), 0.0)
    noise = math.sqrt(np.sum((gains - design @ (solver @ gains)) ** 2) / max(1.0, freedom))
    noise = max(noise, _PRECISION * np.abs(losses).max()) or 1.0
    # An option that holds gates is worth what it gives with their best options. Inner gates come first.
    for name in sorted(columns, key=lambda name: -len(space.holders[name])):
        if space.holders[name]:
            outer, options = max(space.holders[name], key=lambda holder: len(space.holders[holder[0]]))
            rows = solver[columns[name]][space.allowed(name)]
            solver[columns[outer]][options] += rows[(rows @ gains).argmax()]
    estimate, proved = {}, {}
    for name, own in columns.items():
        contrasts = solver[own] - solver[own][onehots[:, own].sum(0).argmax()]
        estimate[name] = row = contrasts @ gains / (_UNIT * noise)
        threshold = math.sqrt(2 * math.log(ends[-1])) * np.linalg.norm(contrasts, axis=1) / _UNIT
        proved[name] = np.sign(row) * np.maximum(np.abs(row) - threshold, 0)
    return Fit(estimate, proved, _UNIT * noise)
