"""The rules of a race by successive halving: who goes on after each round, and who wins.

A short trial favours whatever learns first, and a few hundred held-out images are noisy. So an entrant gains credit for
how fast it still improves, only a difference beyond the noise counts, and a prior decides the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zoo.costs.budget import Unit, shown

_TREND = 0.2  # The share of an entrant's last improvement that longer training is expected to repeat.
_SEED_NOISE = 0.02  # Of the logarithm of a trial's loss, from its initial weights and its batches.
_SURE = 1.5  # Standard errors by which one entrant must lead another.
_SURE_OF_IMAGES = 3.0  # The same, for two scores of one trial.
_MIRROR_TOLERANCE = 0.05  # The share by which mirrored images may raise the loss.
_TURN_TOLERANCE = 0.1  # The share of its lead over guessing that a trial may lose on turned images.


@dataclass(frozen=True)
class Trial:
    """A network's held-out losses after a short training, for each small group of images.

    `mirrored` are its losses on the mirrored images, and `guessing` those against other images' targets. `slack`
    is added to losses before their ratio is taken. `turned` are those after a quarter turn, if that was tried.
    """

    steps: int
    metric: float
    losses: np.ndarray
    mirrored: np.ndarray
    guessing: np.ndarray
    slack: float = 0.0
    turned: np.ndarray | None = None

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def learnt(self) -> bool:
        """Whether it does better than guessing."""
        return bool(self.guessing.mean() - self.loss > _SURE_OF_IMAGES * _error(self.guessing - self.losses))

    @property
    def symmetric(self) -> bool:
        """Whether it does as well on mirrored images, which it has never trained on. Flips are then safe."""
        return self._does_as_well(self.mirrored)

    @property
    def turnable(self) -> bool:
        """Whether it does as well after a quarter turn. Most data has an upright, so noise alone must not pass."""
        if self.turned is None or not self._does_as_well(self.turned):
            return False
        harm = self.turned.mean() - self.loss
        return bool(harm <= _TURN_TOLERANCE * (self.guessing.mean() - self.loss))

    def _does_as_well(self, losses: np.ndarray) -> bool:
        noise = _SURE_OF_IMAGES * _error(losses - self.losses)
        return bool(losses.mean() - self.loss <= max(_MIRROR_TOLERANCE * abs(self.loss + self.slack), noise))


@dataclass(eq=False)
class Entrant:
    """A network in a race. Its `prior` is a merit: 0.1 stands for a loss that is a tenth lower."""

    name: str
    cost: float
    prior: float = 0.0
    trials: list[Trial] = field(default_factory=list)

    def row(self, unit: Unit, won: bool) -> dict[str, Any]:
        """For a summary, which holds no infinity."""
        rounds: list[dict[str, Any]] = [
            {"steps": trial.steps, "score": trial.metric, "loss": trial.loss} for trial in self.trials
        ]
        rounds = [{key: value if math.isfinite(value) else None for key, value in each.items()} for each in rounds]
        return {"name": self.name, "cost": shown(self.cost, unit), "rounds": rounds, "won": won}


def _error(differences: np.ndarray) -> float:
    return float(differences.std(ddof=1) / math.sqrt(len(differences))) if len(differences) > 1 else math.inf


class Standings:
    """How entrants that have run the same rounds compare."""

    def __init__(self, entrants: Sequence[Entrant]) -> None:
        finite = [e for e in entrants if all(math.isfinite(trial.loss) for trial in e.trials)] or list(entrants)
        self.favourite = max(finite, key=lambda entrant: entrant.prior)
        # A user's loss may be negative, and merits are logarithms.
        self._shift = max(max(trial.slack, 1e-9 - 2 * trial.loss) for entrant in finite for trial in entrant.trials)
        # Where nothing has been learnt, the lowest loss only marks the network that memorises least.
        self.informed = any(entrant.trials[-1].learnt for entrant in finite)
        self.ranking = sorted(finite, key=self.merit, reverse=True)
        self._best = min((entrant.trials[-1] for entrant in finite), key=lambda trial: trial.loss)

    def merit(self, entrant: Entrant) -> float:
        *earlier, last = (-math.log(trial.loss + self._shift) for trial in entrant.trials)
        return last + _TREND * (last - earlier[-1] if earlier else 0.0) + entrant.prior

    def leads(self, one: Entrant, other: Entrant) -> bool:
        """Whether `one` is ahead beyond the noise."""
        ours, theirs = (each.trials[-1] for each in (one, other))
        paired = _error(ours.losses - theirs.losses) / ((ours.loss + theirs.loss) / 2 + self._shift)
        return self.informed and self.merit(one) - self.merit(other) > _SURE * math.hypot(paired, _SEED_NOISE)

    def survivors(self, most: int) -> list[Entrant]:
        """The prior's favourite, which may only be a slow starter, and the best of those that are not behind it."""
        others = [e for e in self.ranking if e is not self.favourite and not self.leads(self.favourite, e)]
        return [self.favourite, *others[: most - 1]]

    def winner(self) -> Entrant:
        """The leader, if it is ahead of the prior's favourite beyond the noise. Otherwise the favourite."""
        return self.ranking[0] if self.leads(self.ranking[0], self.favourite) else self.favourite

    def symmetric(self) -> bool | None:
        """Whether flips are safe, as the best trial tells. None if it learnt nothing."""
        return self._best.symmetric if self._best.learnt else None

    def turnable(self) -> bool | None:
        """Whether quarter turns are safe, as the best trial tells. None if it learnt nothing, or did not try them."""
        return self._best.turnable if self._best.learnt and self._best.turned is not None else None

    def decided_by(self) -> str:
        """Says "data" if the winner beat the favourite, or every rival beyond the noise; otherwise "prior"."""
        winner = self.winner()
        beat_all = self.informed and all(self.leads(winner, e) for e in self.ranking if e is not winner)
        return "data" if winner is not self.favourite or beat_all else "prior"
