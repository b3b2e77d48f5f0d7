"""The interface of a task, and the score that it gives a model."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from router.tensors import tensors_in
from zoo.data import Split
from zoo.errors import InputError
from zoo.runs.accuracy import Confusion
from zoo.runs.checkpoints import Checkpoint
from zoo.settings import Settings
from zoo.tasks.classification import classifies, cross_entropy, hits
from zoo.util.checks import one_line
from zoo.util.console import Console

Loss = Callable[[Any, Any], Tensor]
HITS, LOSS, SAMPLES, TOP5, METRIC, BY_CLASS = range(6)  # Places in a task's sums. Each class has two from the last.


@dataclass(frozen=True)
class Objective:
    """The user's own functions of `(outputs, targets)`, each a mean over the batch. A higher metric is better."""

    loss: Loss | None = None
    metric: Callable[[Any, Any], Tensor | float] | None = None


class Score(NamedTuple):
    """A model's means over so many `images`, or other samples.

    `accuracy` is None unless it classifies. `balanced` is set under --balance-classes, and `metric` is the user's own.
    """

    accuracy: Any
    loss: float
    images: int
    balanced: float | None = None
    metric: float | None = None

    @classmethod
    def of(cls, sums: Tensor, split: Split) -> "Score":
        """From a task's sums, in which NaN stands for a figure that it does not have."""
        values = sums.tolist()
        if not (count := values[SAMPLES]):
            raise InputError(f"none of the {len(split)} {split.name} images can be read")
        by_class = zip(values[BY_CLASS::2], values[BY_CLASS + 1 :: 2], strict=True)
        recall = [right / images for right, images in by_class if images]
        accuracy, metric = (None if math.isnan(values[at]) else values[at] / count for at in (HITS, METRIC))
        return cls(accuracy, values[LOSS] / count, int(count), sum(recall) / len(recall) if recall else None, metric)

    @classmethod
    def mean(cls, scores: Iterable["Score"]) -> "Score":
        """Of several networks, on the same samples."""
        means: list[Any] = [None if None in column else statistics.mean(column) for column in zip(*scores, strict=True)]
        return cls(*means)

    @property
    def merit(self) -> float:
        """What models are selected by. Plain accuracy would prefer the one that ignores the rare classes."""
        merit = next(each for each in (self.metric, self.balanced, self.accuracy, -self.loss) if each is not None)
        return -math.inf if math.isnan(merit) else merit

    def beats(self, other: "Score") -> bool:
        return (self.merit, -self.loss) > (other.merit, -other.loss)

    def figures(self, prefix: str) -> dict[str, float]:
        """As the metrics hold them."""
        named = {"accuracy": self.accuracy, "loss": self.loss, "metric": self.metric}
        return {f"{prefix}_{name}": value for name, value in named.items() if value is not None}

    def __str__(self) -> str:
        if self.metric is not None:
            return f"metric {self.metric:.4g}"
        return f"loss {self.loss:.4g}" if self.accuracy is None else f"accuracy {self.accuracy:.2%}"


def count_of(inputs: Any) -> int:
    return len(tensors_in(inputs)[0])


class Task(ABC):
    """Makes batches of its `data`, and says what a model's outputs on them are worth.

    Opened data has, as `zoo.data.Data` does, the splits `train`, `arch`, `val` and `test`, a `name`, `classes`, an
    `image_size`, a `notice`, an `identity` and an `identity_now`, and the methods `describe` and `preprocessing`.
    A batch lists the unreadable files that it has `skipped`. Nothing here is a collective.
    """

    memory_format: ClassVar[torch.memory_format] = torch.preserve_format

    def __init__(self, data: Any, settings: Settings, objective: Objective) -> None:
        self.data, self.settings, self.objective = data, settings, objective

    @staticmethod
    @abstractmethod
    def takes(data: Any) -> bool:
        """Whether it reads this data, as the user gave it or as `open` returned it."""

    @staticmethod
    def past(settings: Settings, folder: Path, saved: Checkpoint | None, console: Console) -> Any:
        """What the first rank's disk knows of the data from earlier runs. Every rank's `open` gets it."""
        return None

    @staticmethod
    @abstractmethod
    def open(source: Any, settings: Settings, search: bool, image_size: int | None, past: Any) -> Any:
        """Opens the data. A `search` holds out a split for the architecture. `image_size` is the model's own."""

    @staticmethod
    def defaults(source: Any) -> dict[str, Any]:
        """The settings that the data brings along."""
        return {}

    @abstractmethod
    def check_unchanged(self, identity: dict[str, Any]) -> None:
        """Raises unless the data is the one that a resumed run began with."""

    @abstractmethod
    def train_batches(
        self, split: Split, seed: int, start: int, plain: bool, **loading: Any
    ) -> Generator[Any, None, None]:
        """This rank's share of global batches `start`, `start + 1` and so on. `plain` ones are augmented less."""

    @abstractmethod
    def eval_batches(self, split: Split, batch_size: int, **loading: Any) -> Generator[Any, None, None]:
        """This rank's share of the split, each sample once."""

    @abstractmethod
    def tensors(self, batch: Any, device: torch.device) -> tuple[Any, Any]:
        """The model's inputs (a tensor, a tuple of arguments or a dict of keywords), and the targets."""

    @abstractmethod
    def example(self) -> tuple[Any, Any]:
        """A small batch's inputs and targets, on the CPU."""

    @abstractmethod
    def model_options(self) -> dict[str, int]:
        """`num_classes`, `in_chans` and `image_size`, with which to build one of the zoo's models."""

    def misfit(self, error: Exception) -> InputError:
        """What to say of a model that raised this on the example."""
        return InputError(f"the model cannot take the data's inputs ({one_line(error)})")

    def check_outputs(self, outputs: Any, targets: Any) -> None:
        """Finds out on the example what would otherwise end the first step, or the first validation."""
        if self.objective.loss is None and not classifies(outputs, targets):
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(
                f"cross-entropy needs logits and a whole number for each label, but the model returns {found} for "
                f"targets of shape {[tuple(each.shape) for each in tensors_in(targets)]}. For another task, give loss=."
            )
        for name, function in vars(self.objective).items():
            if function and (shape := getattr(function(outputs, targets), "shape", ())) != ():
                raise InputError(f"{name}(outputs, targets) must return the batch's mean, not the shape {tuple(shape)}")

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean over a batch, as training sees it."""
        own = self.objective.loss
        return own(outputs, targets) if own else cross_entropy(outputs, targets, self.settings.label_smoothing)

    def for_training(self, inputs: Any, targets: Any, teacher: Any) -> tuple[Any, Any, Loss]:
        """What a weight step makes of a batch, and the loss that goes with that."""
        return inputs, targets, self.loss

    def empty_sums(self, device: torch.device) -> Tensor:
        classes = len(self.data.classes) if self.settings.balance_classes else 0
        return torch.zeros(BY_CLASS + 2 * classes, dtype=torch.float64, device=device)

    def add_sums(self, sums: Tensor, outputs: Any, targets: Any, count: int) -> None:
        """Adds a batch to what `Score.of` reads, without waiting for the device."""
        own = self.objective
        sums[SAMPLES] += count
        sums[LOSS] += count * (own.loss or cross_entropy)(outputs, targets)
        sums[METRIC] += count * own.metric(outputs, targets) if own.metric else math.nan
        if not classifies(outputs, targets):
            sums[HITS] += math.nan
            return
        right = hits(outputs, targets)
        sums[HITS] += right[:, 0].sum()
        sums[TOP5] += right.sum()
        if len(sums) > BY_CLASS:
            sums.index_add_(0, BY_CLASS + 2 * targets, right[:, 0])
            sums.index_add_(0, BY_CLASS + 1 + 2 * targets, sums.new_ones(count))

    def summary(self, confusion: Confusion) -> dict[str, Any]:
        """Its own entries of summary.json."""
        return {}

    def record(self, folder: Path) -> None:  # noqa: B027
        """Stores in a run's folder what `past` reads."""

    def seen(self, rank: int, world_size: int) -> Any:
        """This rank's part of the record of what the model was trained on."""
        return None

    def save_seen(self, folder: Path, parts: list[Any]) -> None:  # noqa: B027
        """Stores that record beside the trained model."""
