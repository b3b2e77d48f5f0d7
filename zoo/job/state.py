"""A run as its stages see it. Each stage reads what the earlier ones have settled here, and adds its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from zoo.runs.checkpoints import Checkpoint
from zoo.settings import Settings
from zoo.tasks import Objective
from zoo.tasks.teacher import Teacher
from zoo.training.context import Context
from zoo.training.loop import Callback
from zoo.training.world import World
from zoo.util.console import Console

PLAN_VERSION = 1


@dataclass(frozen=True)
class Own:
    """What a caller in Python gives beside the settings. Each rank has its own: these need not survive pickling."""

    model: nn.Module | None = None
    entrants: Sequence[nn.Module] = ()  # Networks to race, in place of a model to search.
    data: Any = None
    objective: Objective = field(default_factory=Objective)
    callbacks: Sequence[Callback] = ()


@dataclass(frozen=True)
class Origin:
    """What is known of the model before it is built, which the data must be opened for.

    A run that `searches` holds out images to compare networks on. One that `prunes` makes a supernet of a trained
    model. `scaled` has the models whose weights come with their normalisation.
    """

    searches: bool
    trained: bool = False
    saved: bool = False
    supernet: bool = False
    prunes: bool = False
    scaled: frozenset[str] = frozenset()
    image_size: int | None = None
    trained_size: int | None = None  # That of the images on which its weights were trained.
    has_exits: bool = False


@dataclass
class Job:
    """One run on one rank. `saved` is the checkpoint that it resumes from."""

    world: World
    console: Console
    own: Own
    folder: Path
    settings: Settings
    origin: Origin
    saved: Checkpoint | None
    data: Any = None
    plan: dict[str, Any] = field(default_factory=dict)
    model: Any = None
    teacher: Teacher | None = None
    began: float = field(default_factory=time.monotonic)
    corrupt: set[str] = field(default_factory=set)  # The files that this rank has skipped.

    @property
    def context(self) -> Context:
        """For the settings, the data and the teacher as they are now."""
        return Context(self.settings, self.world, self.data, self.corrupt, self.own.objective, self.teacher)
