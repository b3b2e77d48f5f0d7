"""Trials: short, whole trainings of a race's entrants. The ranks share them, and each trains its own alone."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from router.handshake import local_models
from router.tensors import map_tensors
from zoo.outlines.halving import Entrant, Standings, Trial
from zoo.settings import Settings
from zoo.tasks import Score
from zoo.tasks.base import count_of
from zoo.tasks.classification import cross_entropy
from zoo.training.context import Context, call, split_batch
from zoo.training.phase import Phase
from zoo.training.scoring import recalibrate, recalibration_batches
from zoo.training.trainer import PhaseTrainer
from zoo.training.world import check_stop

# Each round's length, as a share of the final training, and at most so many images: on large data a race stays short.
ROUNDS = ((1 / 16, 40_000), (1 / 6.5, 100_000), (1 / 2.5, 250_000))
LEAST_STEPS = 16  # A shorter trial says nothing.
_HELD_OUT = 1024  # Of each held-out split.
_RECALIBRATION_IMAGES = 256
# Near its floor, cross-entropy tells how confident a network is and no longer how right. This keeps that from counting.
CONFIDENCE = 0.15
_GROUPS = 128  # Of held-out images, each with a mean loss that is one measurement. A user's loss gives only means.

Build = Callable[[], nn.Module]


class Track:
    """Runs a race's rounds on a run's data. Every method is a collective, and gives all ranks the same.

    `images` is how many the winner will be trained on, and `recipe` gives the settings to train a network with.
    """

    def __init__(
        self, context: Context, images: float, recipe: Callable[[nn.Module], Settings], say: Callable[[str], None]
    ) -> None:
        self._world, self._recipe, self.say = context.world, recipe, say
        alone = copy.copy(context.world)
        alone.rank, alone.size = 0, 1
        self._alone = replace(context, world=alone)
        self.steps = [round(min(share * images, most) / context.settings.batch_size) for share, most in ROUNDS]
        # Unless that is settled, trials never see a mirrored image, and can then tell whether flips are safe.
        self.tests_flips = context.settings.flip is None and getattr(context.data, "flip", False)
        self._tests_turns = self.tests_flips and context.settings.turn is None

    @property
    def informs(self) -> bool:
        """Whether the run is long enough for trials to say anything."""
        return self.steps[0] >= LEAST_STEPS

    def run(self, builds: dict[Entrant, Build], number: int) -> None:
        """Adds a trial of round `number`, from 0, to each entrant. The result does not depend on the ranks' number."""
        self.say(f"Trying {len(builds)} network{'s' * (len(builds) > 1)} for {self.steps[number]:,} steps ...")
        world, order = self._world, sorted(builds, key=lambda entrant: -entrant.cost)
        with world.raise_on_all_ranks(), local_models():
            mine = [self._trial(builds[entrant], number) for entrant in order[world.rank :: world.size]]
        for rank, trials in enumerate(world.gather(mine)):
            for entrant, trial in zip(order[rank :: world.size], trials, strict=True):
                entrant.trials.append(trial)

    def halve(self, builds: dict[Entrant, Build], survivors: Sequence[int], first: int = 0) -> Standings:
        """Runs the rounds from `first`. After each but the last, at most the next of `survivors` go on."""
        for number, most in enumerate([*survivors, 1], first):
            self.run(builds, number)
            standings = Standings(list(builds))
            builds = {entrant: builds[entrant] for entrant in standings.survivors(most)}
            if len(builds) == 1:
                break
        return standings

    def _trial(self, build: Build, number: int) -> Trial:
        """All entrants get the same batches, in the same order."""
        self._alone.reseed("trial", number)
        model = self._alone.placed(build())
        settings = replace(self._recipe(model), ema_decay=None, compile=False, lr_warmup_epochs=None)
        context = replace(self._alone, settings=replace(settings, flip=False) if self.tests_flips else settings)
        with closing(PhaseTrainer(context, model, Phase("trial", self.steps[number], settings.lr), 0, None)) as trainer:
            for step in range(self.steps[number]):
                check_stop()
                trainer.fetch(step)
                trainer.step(step)
        # In so few steps the running statistics lag behind the weights.
        recalibrate(context, model, recalibration_batches(context, _RECALIBRATION_IMAGES))
        return self._score(model.eval(), self.steps[number])

    @cached_property
    def _held_out(self) -> tuple[Any, list[Any]]:
        """Shuffled, so that no group is all of one class. Validation images join only if they give no final score."""
        context, data = self._alone, self._alone.data
        order = np.random.default_rng(context.seed_for("held out"))
        splits = [data.arch, *([data.val] if data.test is not None else [])]
        splits = [replace(split, indices=order.permutation(split.indices)[:_HELD_OUT]) for split in splits]
        return splits[0], [batch for split in splits for batch in context.scoring(split)]

    @torch.no_grad()
    def _score(self, model: nn.Module, steps: int) -> Trial:
        context, (split, batches) = self._alone, self._held_out
        sums, loss = context.task.empty_sums(context.world.device), context.objective.loss or cross_entropy
        groups, total = list[Tensor](), len(batches) * context.settings.batch_size // context.settings.accumulate
        for inputs, targets in map(context.tensors, batches):
            if not (count := count_of(inputs)):
                continue
            with context.autocast():
                outputs = call(model, inputs)
                mirrored = model(inputs.flip(-1)) if self.tests_flips else outputs
                turned = model(inputs.rot90(1, (2, 3))) if self._tests_turns else outputs
                context.task.add_sums(sums, outputs, targets, count)
                others = map_tensors(lambda target: target.roll(1, 0), targets)
                for *views, true, false in split_batch(
                    (outputs, mirrored, turned, targets, others), max(1, count // max(2, total // _GROUPS))
                ):
                    groups.append(torch.stack([*(loss(view, true) for view in views), loss(views[0], false)]))
        losses, mirror, turn, guessing = torch.stack(groups).double().cpu().numpy().T
        slack = 0.0 if context.objective.loss else CONFIDENCE
        return Trial(
            steps, Score.of(sums, split).merit, losses, mirror, guessing, slack, turn if self._tests_turns else None
        )
