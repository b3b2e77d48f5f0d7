"""`zoo.search([model, ...])`: the plan that races the user's networks, and what all races share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from router.gate_base import named_gates
from router.handshake import local_models
from router.tensors import map_tensors
from zoo.costs import Budget, measure_modules, price
from zoo.costs.budget import shown
from zoo.costs.tape import as_positional
from zoo.errors import InputError, naming
from zoo.exits import EarlyExits
from zoo.extraction.copying import copy_of
from zoo.extraction.fixing import routed_copy, subnet_of
from zoo.extraction.recalibration import arguments
from zoo.job.checking import check_model
from zoo.job.defaults import with_defaults
from zoo.job.minutes import affordable_images
from zoo.job.recipe import is_trained, planned_batch, planned_epochs
from zoo.job.state import Job
from zoo.job.teaching import named_teacher
from zoo.outlines.halving import Entrant, Standings
from zoo.outlines.trials import ROUNDS, Build, Track
from zoo.save import has_config
from zoo.settings import Settings, fill
from zoo.supernets.pricing import setup_for
from zoo.training.context import split_batch
from zoo.util.checks import short_repr, some
from zoo.util.console import Console

MAX_ENTRANTS = 1000
# The merit of twice the size. After long training a larger network usually wins, which a short trial does not show.
_CAPACITY = 0.04
_TRIAL_BATCH = 64
_SHIFT = 2  # Pixels.
_SECONDS = 1.0  # Of timing.


def budget_of(settings: Settings) -> Budget | None:
    if settings.target_macs:
        return Budget.from_shown(settings.target_macs, "macs")
    return Budget(settings.target_ms, "ms") if settings.target_ms else None


def checked_entrants(models: Sequence[Any]) -> list[nn.Module]:
    if not 0 < len(models) <= MAX_ENTRANTS:
        raise InputError(f"a race takes 1 to {MAX_ENTRANTS:,} networks, not {len(models):,}")
    for index, model in enumerate(models):
        if not isinstance(model, nn.Module):
            raise InputError(f"network {index} of the race is {short_repr(model)}, not an nn.Module: see create_model")
        if isinstance(model, EarlyExits):
            raise InputError(
                f"network {index} of the race has early exits. Race its .model, and add them to the winner"
            )
    return list(models)


def planned(job: Job) -> tuple[dict[str, Any], float]:
    """The settings that any race chooses, and the epochs for which its winner trains."""
    samples = len(job.data.train) + len(job.data.arch or ())
    chosen: dict[str, Any] = {"batch_size": planned_batch(job.settings, samples, job.world.size)}
    chosen["keep"] = "best" if job.settings.patience else "last"  # It gains until the learning rate reaches zero.
    if side := job.data.image_size:  # The usual larger shift fills with black, whose edge a texture never has.
        chosen["shift"] = min(_SHIFT, side // 8)
    return chosen, planned_epochs(samples)


def check_trainable(job: Job, settings: Settings, model: nn.Module) -> None:
    """Finds out before a race what would otherwise end a trial, or the training after it."""
    settings = with_defaults(settings, model, len(job.data.train), job.origin.trained or is_trained(model))
    check_model(model, settings, job.context.task, job.world.size)


def open_track(job: Job, settings: Settings, typical: nn.Module, cost: float) -> Track:
    """Collective. The race takes about `cost` times as long as training the `typical` network under `settings`."""
    samples = len(job.data.train) + len(job.data.arch)
    if teacher := settings.teacher:  # Trials do without it, but a wrong one should not wait for them.
        job.world.on_rank0(lambda: named_teacher(teacher, job.data, Console(speaks=False)))
    # A trial is one rank's work, and so short that it gains from more steps.
    settings = replace(settings, batch_size=max(settings.accumulate, min(settings.batch_size, _TRIAL_BATCH)))

    def recipe(model: nn.Module) -> Settings:
        return with_defaults(settings, model, samples, job.origin.trained or is_trained(model))

    context, images = (
        replace(job.context, settings=settings),
        (settings.epochs + (settings.finetune_epochs or 0)) * samples,
    )
    if settings.minutes:
        images = min(images, affordable_images(job, replace(context, settings=recipe(typical)), typical) / (1 + cost))
    return Track(context, images, recipe, job.console.say)


def tell_of_data(job: Job, learnt: bool | None, flip: bool | None, turn: bool | None = None) -> None:
    if learnt is False:
        job.console.warn("no trial did better than guessing, so the data has chosen nothing. Check its labels.")
    if flip is not None:
        job.console.say(
            f"Flips are {'on: mirrored images score as well' if flip else 'off: mirrored images score worse'}."
        )
    if turn:
        job.console.say("Quarter turns are on: rotated images score as well.")


class Racing:
    """Plans the training of whichever of the user's networks wins a race within the budget."""

    def applies(self, job: Job) -> bool:
        return bool(job.own.entrants)

    def plan(self, job: Job) -> dict[str, Any]:
        models, budget = job.own.entrants, budget_of(job.settings)
        chosen, epochs = planned(job)
        settings = fill(job.settings, **(chosen := chosen | {"epochs": epochs}))
        with job.world.raise_on_all_ranks(), local_models():
            sizes = [_size(job, settings, index, model) for index, model in enumerate(models)]
        if trained := [str(index) for index, model in enumerate(models) if is_trained(model)]:
            job.console.say(f"These networks come with trained weights, and are fine-tuned: {some(trained)}.")
        timed = budget is not None and budget.unit == "ms"
        costs = job.world.broadcast_from_rank0(lambda: _times(job) if timed else [macs for macs, _ in sizes])
        field = [
            Entrant(f"{index}: {type(model).__name__}", cost, _CAPACITY * math.log2(max(1, macs * weights)) / 2)
            for index, (model, cost, (macs, weights)) in enumerate(zip(models, costs, sizes, strict=True))
        ]
        builds: dict[Entrant, Build] = {
            e: partial(routed_copy, m, job.settings.seed) for e, m in zip(field, models, strict=True)
        }
        builds = {entrant: build for entrant, build in builds.items() if not budget or entrant.cost <= budget.amount}
        if budget and not builds:
            raise InputError(
                f"a budget of {budget} is below the cheapest network, which costs {Budget(min(costs), budget.unit)}"
            )
        counts = [len(builds), max(2, math.ceil(len(builds) / 3)), max(2, math.ceil(len(builds) / 9))]
        cost = sum(count * share for count, (share, _) in zip(counts, ROUNDS, strict=True))
        winner = max(builds, key=lambda entrant: entrant.prior)
        with local_models():
            track = open_track(job, settings, builds[winner](), cost)
        standings: Standings | None = None
        if track.informs and (len(builds) > 1 or track.tests_flips):
            winner = (standings := track.halve(builds, counts[1:] if len(builds) > 3 else counts[1:2])).winner()
        decided_by = standings.decided_by() if standings else "prior"
        flip = standings.symmetric() if standings and track.tests_flips else None
        turn = standings.turnable() if standings else None
        job.console.say(f"Winner: network {winner.name}. Chosen by the {decided_by}.")
        tell_of_data(job, standings.informed if standings else None, flip, turn)
        unit = budget.unit if budget else "macs"
        summary = {
            "winner": field.index(winner),
            "decided_by": decided_by,
            **({f"target_{unit}": budget.shown} if budget else {}),
            "measured_ms" if timed else "predicted_macs": shown(winner.cost, unit),
            "flip": flip,
            "turn": turn,
            "trial_unit": "ms" if timed else "MMACs",
            "trials": [entrant.row(unit, entrant is winner) for entrant in field],
        }
        found = {name: safe for name, safe in {"flip": flip, "turn": turn}.items() if safe is not None}
        return {"settings": chosen | found, "summary": summary}

    def build(self, job: Job) -> nn.Module:
        """A copy. One of the user's own classes is saved so that `create_model(folder, model=...)` opens it."""
        if (index := job.plan["summary"]["winner"]) >= len(job.own.entrants):
            raise InputError(f"this run trains network {index} of a race: resume it with zoo.search and the same list")
        model = job.own.entrants[index]
        return routed_copy(model, job.settings.seed) if has_config(model) else subnet_of(model, {}, job.settings.seed)


def _example(job: Job) -> Any:
    """One sample's inputs."""
    return split_batch(job.context.task.example()[0], 2)[0]


def _size(job: Job, settings: Settings, index: int, model: nn.Module) -> tuple[float, int]:
    """The network's MACs and parameters. Raises if it cannot be trained on the data."""
    with naming(f"network {index}"):
        if any(gate.learns for gate in named_gates(model).values()):
            raise InputError("it has choices to search. Give it alone, or give networks from zoo.extract")
        check_trainable(job, settings, twin := routed_copy(model, job.settings.seed).cpu())
        return price(twin, _example(job)).range()[1], sum(weight.numel() for weight in twin.parameters())


def _times(job: Job) -> list[float]:
    setup = setup_for(job.data.image_size or 224, job.world.device.type, job.settings.runtime)
    batch = map_tensors(lambda x: torch.cat([x] * setup.batch_size), _example(job))
    pieces = [as_positional(copy_of(model), *arguments(batch)) for model in job.own.entrants]
    try:
        return measure_modules(pieces, setup, seconds=_SECONDS)
    except InputError as error:
        if job.settings.runtime or setup.runtime == "torch":
            raise
        job.console.say(f"ONNX Runtime cannot run them all ({error}), so they are timed in PyTorch.")
        return measure_modules(pieces, replace(setup, runtime="torch"), seconds=_SECONDS)
