"""`--minutes`: times a few real steps, and sets the run's epochs so that it ends in time."""

import math
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zoo.errors import InputError
from zoo.extraction.fixing import routed_copy
from zoo.job.searching import FITNESS_IMAGES, RECALIBRATION_IMAGES
from zoo.job.state import Job
from zoo.searching import ESTIMATORS
from zoo.searching.merit import prior_merits
from zoo.settings import flag
from zoo.supernets import Supernet
from zoo.training.context import Context
from zoo.training.phase import Phase
from zoo.training.trainer import PhaseTrainer

LENGTHS = ("epochs", "warmup_epochs", "finetune_epochs")
_USED = 0.9  # Of the time that is left. Machines slow down, and logs and checkpoints take a little.
_ENDS = 6.0  # Seconds, for starting Python and for writing the model, its ONNX file and the report.
_WARM, _TIMED, _SECONDS = 3, 40, 1.0  # Steps that are not timed; at most so many that are; for about so long.
_FORWARD = 0.4  # A forward's share of a step.
_COMPARED = 4  # Forwards of an architecture step.
_SELECTION = 1 / 3  # Of the time, for an estimator that scores networks after the training.
_MOST = 4.0  # Times the usual length. More epochs than that would gain little.


def check_minutes(job: Job) -> None:
    for name in job.settings.given.intersection(LENGTHS) if job.settings.minutes and not job.saved else ():
        raise InputError(f"--minutes sets the run's length, so it cannot go with {flag(name)}")


def _seconds_left(job: Job) -> float:
    """Collective."""
    assert job.settings.minutes is not None
    left = 60 * job.settings.minutes - _ENDS - job.world.broadcast_from_rank0(lambda: time.monotonic() - job.began)
    if left <= 0 and not job.plan:  # After a race it trains a little, so that the race is not lost.
        enough = job.settings.minutes + 0.2 - left / 60
        raise InputError(f"--minutes {job.settings.minutes:g} leaves no time to train. Give {enough:.2g} or more.")
    return _USED * max(left, _ENDS / 2)


def _step_seconds(context: Context, model: nn.Module) -> float:
    """Collective. The slowest rank's mean time for a training step, taken on a copy."""
    twin = context.placed(routed_copy(model, 0))
    if context.settings.routes == "shrinking":  # Its first steps train one route, and its mean step 3.35.
        context = replace(context, settings=replace(context.settings, routes="sandwich"))
    with closing(PhaseTrainer(context, twin, Phase("timing", _WARM + _TIMED, context.settings.lr), 0, None)) as trainer:

        def take(steps: range) -> float:
            start = time.monotonic()
            for step in steps:
                with context.world.raise_on_all_ranks():
                    trainer.fetch(step)
                trainer.step(step)
            if context.world.device.type != "cpu":
                torch.accelerator.synchronize()
            return max(context.world.gather(time.monotonic() - start)) / len(steps)

        take(range(_WARM - 1))
        count = max(2, min(_TIMED, round(_SECONDS / take(range(_WARM - 1, _WARM)))))
        return take(range(_WARM, _WARM + count))


def _found_seconds(context: Context, supernet: Supernet) -> float:
    """Collective. The search may keep the network that it starts from, or spend the rest of its budget."""
    assert supernet.budget is not None
    first = supernet.best_route(supernet.budget)
    largest = supernet.cost_table.best(prior_merits(supernet.sizes()), supernet.budget)
    routes = [first] if largest == first else [first, largest]
    return max(_step_seconds(context, supernet.subnet(route)) for route in routes)


def affordable_images(job: Job, context: Context, model: nn.Module) -> float:
    """Collective. On how many images the ranks together could still train this model."""
    seconds = _step_seconds(context, model)
    return _seconds_left(job) / seconds * context.settings.batch_size


def _fit_selection(job: Job, each: float) -> float:
    """Collective. Scores fewer networks, which take `each` seconds, to leave time to train. Returns their seconds."""
    settings, left = job.settings, _seconds_left(job)
    assert settings.minutes is not None
    counts: dict[str, Any] = {"generations": settings.generations, "population": settings.population}
    for name, other, least in (("generations", "population", 2), ("population", "generations", 4)):
        if name not in settings.given:
            counts[name] = min(counts[name], max(least, int(_SELECTION * left / each / counts[other])))
    if (seconds := each * math.prod(counts.values())) > (1 - _SELECTION) * left:
        enough = settings.minutes + (seconds / (1 - _SELECTION) - left) / _USED / 60 + 0.2
        raise InputError(
            f"--minutes {settings.minutes:g} leaves no time to train: scoring {math.prod(counts.values())} networks "
            f"takes {seconds / 60:.2g} minutes. Give {enough:.2g} or more."
        )
    job.settings = replace(settings, **counts, chosen=settings.chosen.union(counts.keys() - settings.given))
    return seconds


def fit_to_minutes(job: Job) -> None:
    """Collective. Scales a new run's epochs. They are stored with its settings, so a resumed run is the same run."""
    settings, data, model = job.settings, job.data, job.model
    if not settings.minutes or job.saved:
        return
    step, per_epoch = _step_seconds(job.context, model), job.context.per_epoch
    scoring = step * _FORWARD * len(data.test or data.val) / settings.batch_size
    validation = _FORWARD * len(data.val) / settings.batch_size
    if isinstance(model, Supernet):
        found = _found_seconds(job.context, model)
        searching = step * (1 + _FORWARD * _COMPARED / (settings.arch_every or _TIMED))
        planned = settings.epochs * per_epoch * searching + settings.finetune_epochs * (per_epoch + validation) * found
        if ESTIMATORS[settings.estimator].measures == "score":
            images = RECALIBRATION_IMAGES + min(FITNESS_IMAGES, len(data.arch))
            scoring += _fit_selection(job, found * _FORWARD * images / settings.batch_size)
    else:
        planned = settings.epochs * (per_epoch + validation) * step
    factor = min(_MOST, max(_seconds_left(job) - scoring, step) / planned)
    lengths: dict[str, Any] = {
        name: float(f"{factor * epochs:.3g}") for name in LENGTHS if (epochs := getattr(settings, name))
    }
    job.settings = replace(job.settings, **lengths, chosen=job.settings.chosen.union(lengths))
    epochs = job.settings.epochs + (job.settings.finetune_epochs or 0)
    job.console.say(f"To end within {settings.minutes:g} minutes, it trains for {epochs:.3g} epochs.")
