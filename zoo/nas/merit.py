"""Each candidate's merit: what comparisons have proved of it, plus what its size promises.

A short search cannot tell apart networks whose losses differ by less than its noise, and there favours those that learn
first. So only differences beyond the noise count, and a prior decides the rest. Both are in units of that noise: the
more precise the measurements, the less the prior weighs.
"""

import math
from collections.abc import Sequence

import numpy as np

_UNIT = 3.0  # A merit of 1, in standard deviations of one loss's noise. A typical largest candidate's prior is 1.
_OPTIONAL = 0.5  # Of that, where the place can be left out: the signal then has another way through.
_RIDGE = 0.1
_PRECISION = 1e-6  # Of a loss in float32.
_LEAST_FREEDOM = 8  # Residual degrees of freedom. With fewer, the noise is unknown.
MAX_LOSSES = 512  # The newest count. They bound the size of the fit, whatever the size of the space.

Comparison = list[tuple[list[int], float]]  # Different paths, each with its loss on the same images.


def prior_merits(sizes: Sequence[Sequence[float]]) -> list[np.ndarray]:
    """The square root of what a candidate computes beyond its place's smallest: more helps, by less and less."""
    extras = [np.array(row, float) - min(row) for row in sizes]
    typical = float(np.mean([row.max() for row in extras])) or 1.0
    weights = [1.0 if min(row) > 0 else _OPTIONAL for row in sizes]
    return [weight * np.sqrt(extra / typical) for weight, extra in zip(weights, extras, strict=True)]


def measured_merits(comparisons: Sequence[Comparison], counts: Sequence[int]) -> list[np.ndarray]:
    """Fits loss = the batch's own + a term for each place's candidate, and keeps what stands out of the noise.

    `counts` has each place's number of candidates. A merit is relative to its place's most compared candidate, and is
    soft-thresholded at sqrt(2 ln n) standard errors, which n estimates of nothing are unlikely to reach.
    """
    starts = np.cumsum([0, *counts])
    merits = np.zeros(starts[-1])
    if comparisons:
        drawn = [np.array([starts[:-1] + path for path, _ in comparison]) for comparison in comparisons]
        onehots = [np.zeros((len(rows), starts[-1])) for rows in drawn]
        for onehot, rows in zip(onehots, drawn, strict=True):
            np.put_along_axis(onehot, rows, 1, 1)
        losses = [np.array([loss for _, loss in comparison]) for comparison in comparisons]
        design, gains = (np.concatenate([part - part.mean(0) for part in parts]) for parts in (onehots, losses))
        gains = -gains
        solver = np.linalg.solve(design @ design.T + _RIDGE * np.eye(len(design)), design).T
        freedom = len(design) - len(comparisons) - np.sum(design * solver.T)
        if freedom >= _LEAST_FREEDOM:
            noise = max(_PRECISION, math.sqrt(np.sum((gains - design @ (solver @ gains)) ** 2) / freedom))
            seen = np.split(np.concatenate(onehots).sum(0), starts[1:-1])
            contrasts = solver - solver[np.repeat(starts[:-1] + [row.argmax() for row in seen], counts)]
            threshold = math.sqrt(2 * math.log(len(merits))) * noise * np.linalg.norm(contrasts, axis=1)
            merits = (
                np.sign(estimates := contrasts @ gains) * np.maximum(np.abs(estimates) - threshold, 0) / (_UNIT * noise)
            )
    return np.split(merits, starts[1:-1])
