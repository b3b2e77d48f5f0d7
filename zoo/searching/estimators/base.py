"""The interface of an estimator."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from zoo.searching.controller import Schedule
from zoo.searching.space import Rows, SearchSpace
from zoo.searching.trial import Trial


class Estimator(ABC):
    """Learns each option's merit from a closure's losses. Every rank holds the same one, and takes the same steps.

    A subclass's further keyword arguments are options of `Searcher`.
    """

    warmup: ClassVar[float] = 0.25  # The share of the steps before the merits steer which routes train.
    schedule: ClassVar[Schedule] = Schedule()
    uses_prior: ClassVar[bool] = False  # By default.
    # What `zoo train` gives it: a batch's loss, with or without a gradient; the paper's reward for a batch; or, once
    # the supernet has finished training, the score of each network on all the held-out data.
    measures: ClassVar[Literal["loss", "gradient", "reward", "score"]] = "loss"
    loss_has_cost = False  # Whether the closure penalises cost itself, so that the controller must not.

    def __init__(self, space: SearchSpace, prior: Rows, steps: int) -> None:
        self.space, self.prior, self.steps = space, prior, steps

    @abstractmethod
    def step(self, trial: Trial) -> float:
        """Learns from one batch. Returns a loss to report, or NaN if nothing was finite."""

    @abstractmethod
    def evidence(self) -> Rows:
        """The merits that the data alone has given."""

    def merits(self) -> Rows:
        """The evidence, added to the start and the prior."""
        return {name: self.space.start[name] + self.prior[name] + row for name, row in self.evidence().items()}

    def merit_per_loss(self) -> float | None:
        """The merit that an option which lowers the loss by 1 would have gained by now, where that is known."""
        return None

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, lists and dicts."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
