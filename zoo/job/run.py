"""A run from start to end, as a list of stages. Each is a collective."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from zoo.data.decode import CorruptImage
from zoo.errors import InputError
from zoo.job.building import build_model, facts_of
from zoo.job.finish import Result, announce, finish
from zoo.job.minutes import check_minutes, fit_to_minutes
from zoo.job.opening import open_data, open_run
from zoo.job.phases import parts_of, train
from zoo.job.planning import make_plan
from zoo.job.state import Job, Own
from zoo.runs import config, rosters
from zoo.runs.folder import PLAN
from zoo.runs.summary import summary_at
from zoo.training import advice
from zoo.training.loop import Loop
from zoo.training.phase import Phase
from zoo.training.world import World, deferred_stops
from zoo.util.console import Console
from zoo.util.files import atomic_write


def run_job(world: World, flags: dict[str, Any], own: Own | None = None, quiet: bool = False) -> Result:
    """Bad input raises `InputError` on every rank, and a signal `Stopped`."""
    with ExitStack() as stack:
        job = open_run(world, Console(speaks=world.rank == 0 and not quiet), own or Own(), flags, stack)
        stack.enter_context(_noting_unreadable(job))
        check_minutes(job)
        open_data(job)
        make_plan(job)
        build_model(job)
        world.connect(job.settings.timeout)
        fit_to_minutes(job)
        parts = parts_of(job)
        loop = _start(job, [part.phase for part in parts], stack)
        network = train(job, loop, parts)
        return finish(job, loop, network)


def _start(job: Job, phases: list[Phase], stack: ExitStack) -> Loop:
    """Writes the run's inputs. For as long as `stack` lasts, a stop saves first, and an error says how to go on."""
    _check_length(job, phases)
    announce(job, phases)
    stack.enter_context(deferred_stops())
    job.world.on_rank0(lambda: _write_inputs(job, phases[-1]))
    table = getattr(job.model, "cost_table", None)
    constants = {
        "settings": config.stored(job.settings),
        "data": job.data.identity,
        "plan": job.plan,
        "facts": facts_of(job),
        "costs": table and table.to_dict(),
        "cost_unit": getattr(job.model, "cost_unit", None),
    }
    loop = stack.enter_context(
        closing(Loop(job.context, job.console, job.folder, constants, job.saved, job.began, job.own.callbacks))
    )
    stack.enter_context(_advising_on_memory(job, loop))
    stack.enter_context(loop.saying_how_to_resume())
    job.console.start(loop.progress.step, sum(phase.steps for phase in phases))
    return loop


def _check_length(job: Job, phases: list[Phase]) -> None:
    if job.saved and (now := job.settings.epochs) != (before := job.saved["settings"]["epochs"]):
        phase = next(phase for phase in phases if phase.name == job.saved["progress"]["phase"])
        if job.saved["progress"]["found"].get("path") or not phase.lr:
            raise InputError(
                f"cannot resume: --epochs was {before:g} and is now {now:g}, "
                "but the supernet has finished training. --finetune-epochs can still change."
            )
        if job.settings.routes == "shrinking":
            raise InputError(
                f"cannot resume: --epochs was {before:g} and is now {now:g}, which would skip or repeat stages of "
                "progressive shrinking. --finetune-epochs can still change."
            )


def _write_inputs(job: Job, last: Phase) -> None:
    """Leaves a finished run as it is: its config must go on describing its result."""
    settings, folder, saved = job.settings, job.folder, job.saved
    if saved and summary_at(folder, (progress := saved["progress"])["step"]) and progress["phase"] == last.name:
        out_of_patience = settings.patience and progress["stale"] >= settings.patience
        if progress["phase_step"] >= last.steps or out_of_patience:
            job.console.say("The run has finished, and stays as it is.")
            return
    if settings.resume and not saved:
        job.console.warn(f"{folder} has no checkpoint to resume, so the run starts from step 0")
    config.write_inputs(folder, settings, getattr(job.model, "cost_table", None))
    job.context.task.record(folder)
    if job.plan:
        atomic_write(folder / PLAN, json.dumps(job.plan, indent=2) + "\n")


@contextmanager
def _noting_unreadable(job: Job) -> Iterator[None]:
    """The error says to replace or remove the image, so from now on the run must take data that has changed."""
    try:
        yield
    except CorruptImage as error:
        if job.world.rank == 0:
            rosters.note_unreadable(job.folder, error.path)
        raise


@contextmanager
def _advising_on_memory(job: Job, loop: Loop) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not advice.is_out_of_memory(error):
            raise
        can_checkpoint = hasattr(job.model, "set_grad_checkpointing")
        text = advice.out_of_memory(job.settings, job.world.size, job.folder, can_checkpoint, not loop.saved_step)
        raise (MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError)(text) from error
