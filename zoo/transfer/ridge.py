"""A linear classifier by ridge regression. Leave-one-out scores it, so it needs no held-out images."""

import torch
from torch import Tensor
from torch.nn import functional as F

_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # For each feature.
_SCALES = tuple(2 ** (step / 2) for step in range(14))  # From a regression's outputs to logits.
_SMOOTHING = 0.1  # Without it, classes that separate would ask for an endless scale.
_FLOOR = 0.05  # Of the mean deviation, added to each feature's: one that is nearly constant would be blown up.
_RANK = 1e-6  # Directions with less than this share of the largest variance are rounding errors.


def _principal_axes(z: Tensor) -> tuple[Tensor, Tensor]:
    """The directions in which the rows vary, and the sum of squares along each, from the smaller Gram matrix."""
    wide = z.shape[1] > len(z)
    gram = (z @ z.T if wide else z.T @ z).double()
    # Images unlike photos leave most features dead. LAPACK fails on so many zeros, so the spectrum is shifted.
    squares, vectors = torch.linalg.eigh(gram + torch.eye(len(gram)))
    kept = (squares := squares - 1) > _RANK * squares[-1].clamp(min=1)
    squares, vectors = squares[kept].float(), vectors[:, kept].float()
    return (z.T @ vectors / squares.sqrt() if wide else vectors), squares


class Ridge:
    """Fits `weight` and `bias` to one-hot labels. `logits` has each image's, from the fit to all the others."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        features = features.float().nan_to_num(0, 0, 0)
        self._mean, deviation = features.mean(0), features.std(0, correction=0)
        self._deviation = deviation + _FLOOR * deviation.mean() + 1e-12
        self._axes, squares = _principal_axes(z := (features - self._mean) / self._deviation)
        self._rows, targets = z @ self._axes, F.one_hot(labels, classes).float()
        self._shares = targets.mean(0)
        projected = self._rows.T @ (targets - self._shares)

        def errors(inverse: Tensor) -> Tensor:
            leverage = self._rows.square() @ inverse + 1 / len(z)
            residuals = targets - self._shares - self._rows @ (inverse[:, None] * projected)
            return residuals / (1 - leverage).clamp(min=1e-4)[:, None]

        inverses = [1 / (squares + penalty * z.shape[1]) for penalty in _PENALTIES]
        self._inverse = min(inverses, key=lambda inverse: float(errors(inverse).square().sum()))
        self._errors, self._coefficients = errors(self._inverse), self._inverse[:, None] * projected
        left_out = targets - self._errors
        self._scale = min(
            _SCALES, key=lambda s: F.cross_entropy(s * left_out, labels, label_smoothing=_SMOOTHING).item()
        )
        self.logits = self._scale * left_out
        self.weight = self._scale * (self._axes @ self._coefficients).T / self._deviation
        self.bias = self._scale * self._shares - self.weight @ self._mean

    def logits_of_variants(self, features: Tensor) -> Tensor:
        """As `logits`, for another view of each of the first images, such as its mirror image."""
        count = len(features)
        rows = (features.float().nan_to_num(0, 0, 0) - self._mean) / self._deviation @ self._axes
        influence = (rows * self._rows[:count]) @ self._inverse + 1 / len(self._rows)
        return self._scale * (self._shares + rows @ self._coefficients - influence[:, None] * self._errors[:count])
