"""A run from start to end. Rank 0 reads the config, the checkpoint and the table, and tells the others."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.data import Data, steps_per_epoch
from zoo.data.decode import CorruptImage
from zoo.errors import InputError
from zoo.job import finish, prepare
from zoo.job.defaults import for_kind, make_phases, with_defaults
from zoo.job.finish import Result
from zoo.job.phases import train
from zoo.job.teaching import named_teacher
from zoo.nas import pricing
from zoo.nas.custom import Custom
from zoo.runs import checkpoints, config, rosters
from zoo.runs.folder import claim
from zoo.runs.summary import summary_at
from zoo.settings import Settings
from zoo.training import advice
from zoo.training.context import Context
from zoo.training.loop import Loop
from zoo.training.phase import Phase
from zoo.training.teacher import Teacher
from zoo.training.world import World, deferred_stops
from zoo.util.console import Console

Saved = checkpoints.Checkpoint | None


def run_job(world: World, flags: dict[str, Any], own_model: nn.Module | None = None, quiet: bool = False) -> Result:
    """Collective. Bad input raises `InputError` on every rank, and a signal `Stopped`."""
    console = Console(speaks=world.rank == 0 and not quiet)
    with ExitStack() as stack:
        folder, settings, kind, saved = world.broadcast_from_rank0(
            lambda: _open_run(stack, flags, console, own_model is not None)
        )
        if world.rank == 0:
            stack.enter_context(_noting_unreadable(folder))
        world.use(settings.device)
        world.on_rank0(lambda: prepare.check_settings(settings, world))
        context, model = _set_up(world, settings, kind, own_model, folder, saved, console)
        settings, data = context.settings, context.data
        phases = make_phases(settings, model, context.per_epoch)
        if saved:
            _check_length(saved, settings, phases)
        world.connect(settings.timeout)
        finish.announce(console, context, model, folder, saved)

        stack.enter_context(deferred_stops())
        world.on_rank0(lambda: _write_inputs(context, model, phases[-1], folder, saved, console))
        constants = {
            "settings": config.stored(settings),
            "data": data.identity,
            "facts": prepare.facts_of(model, context.teacher),
            "costs": pricing.stored_costs(model),
            "cost_unit": getattr(model, "cost_unit", None),
        }
        loop = stack.enter_context(closing(Loop(context, console, folder, constants, saved)))
        first_step = loop.progress.step
        stack.enter_context(_advising_on_memory(context, model, folder, loop))
        stack.enter_context(loop.saying_how_to_resume())
        console.start(first_step, sum(phase.steps for phase in phases))
        network = train(context, loop, model, phases, folder, saved, console)
        console.stop()
        result = finish.finish(context, console, folder, network, model, loop, first_step)
        for skipped in result.summary.get("skipped_file_names", [])[:1]:
            world.on_rank0(partial(rosters.note_unreadable, folder, skipped))
        return result


def _open_run(
    stack: ExitStack, flags: dict[str, Any], console: Console, own_model: bool
) -> tuple[Path, Settings, prepare.Kind, Saved]:
    given = config.for_new_run(flags)
    settings = Settings(**given)
    folder = stack.enter_context(claim(settings.output, settings.model, settings.resume, settings.latency_table))
    saved = checkpoints.load_newest(folder, console.warn) if settings.resume else None
    if saved:
        settings, changes = config.resumed(saved["settings"], given, saved["progress"]["step"])
        for change in changes:
            console.warn(change)
    kind = prepare.kind_of(settings, console, own_model)
    return folder, settings if saved else for_kind(settings, kind, given), kind, saved


@contextmanager
def _noting_unreadable(folder: Path) -> Iterator[None]:
    """The error says to replace or remove the image, so from now on the run must take data that has changed."""
    try:
        yield
    except CorruptImage as error:
        rosters.note_unreadable(folder, error.path)
        raise


@contextmanager
def _advising_on_memory(context: Context, model: nn.Module, folder: Path, loop: Loop) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not advice.is_out_of_memory(error):
            raise
        can_checkpoint = hasattr(model.model if isinstance(model, Custom) else model, "set_grad_checkpointing")
        text = advice.out_of_memory(context.settings, context.world.size, folder, can_checkpoint, not loop.saved_step)
        raise (MemoryError if isinstance(error, MemoryError) else torch.OutOfMemoryError)(text) from error


def _write_inputs(
    context: Context, model: nn.Module, last: Phase, folder: Path, saved: Saved, console: Console
) -> None:
    """Leaves a finished run as it is: its config must go on describing its result."""
    settings = context.settings
    if saved and summary_at(folder, (progress := saved["progress"])["step"]) and progress["phase"] == last.name:
        out_of_patience = settings.patience and progress["stale"] >= settings.patience
        if progress["phase_step"] >= last.steps or out_of_patience:
            console.say("The run has finished, and stays as it is.")
            return
    if settings.resume and not saved:
        console.warn(f"{folder} has no checkpoint to resume, so the run starts from step 0")
    config.write_inputs(folder, settings, getattr(model, "latency_table", None))
    rosters.record(folder, context.data)


def _set_up(
    world: World,
    settings: Settings,
    kind: prepare.Kind,
    own_model: nn.Module | None,
    folder: Path,
    saved: Saved,
    console: Console,
) -> tuple[Context, Any]:
    data = prepare.open_data(settings, kind, world, folder, saved, console)
    if data.notice:
        console.say(data.notice)
    if kind.trained and kind.trained_size and kind.trained_size >= 2 * data.image_size:
        console.warn(
            f"{settings.model} was trained at {kind.trained_size} px, and runs at {data.image_size} px here. "
            f"A larger --image-size, such as {2 * data.image_size}, is slower but usually much more accurate."
        )
    with world.raise_on_all_ranks():  # The user's own classes need not survive pickling, so each rank wraps its copy.
        model: Any = None if own_model is None else Custom(own_model, settings.seed)

    def scaled_for(model: Any) -> Data:
        if settings.pretrained or (kind.saved and kind.trained):  # The weights expect their own normalisation.
            return replace(data, mean=tuple(model.pretrained_cfg["mean"]), std=tuple(model.pretrained_cfg["std"]))
        return data

    def build() -> tuple[Any, Settings, Any, Teacher | None]:
        built, given = (model, settings) if model is not None else prepare.build_model(settings, kind, data)
        given = with_defaults(given, built, steps_per_epoch(data.train, given.batch_size), kind.trained, kind.cut)
        given = replace(given, image_size=data.image_size)
        prepare.try_model(built, given, data, world)
        teacher = named_teacher(given.teacher, scaled_for(built), console) if given.teacher else None
        if saved:
            prepare.check_same_model(saved["facts"], prepare.facts_of(built, teacher))
        if kind.searches:
            pricing.price(built, given, data, world, saved, console)
            given = pricing.set_budget(built, given)
        return None if built is model else built, given, pricing.stored_costs(model), teacher

    built, settings, costs, teacher = world.broadcast_from_rank0(build)
    if model is None:
        model = built
    else:
        pricing.price(model, settings, data, world, {"costs": costs}, console)
        pricing.set_budget(model, settings)
    corrupt = set(saved["corrupt"] if saved else ())
    context = Context(settings, world, scaled_for(model), corrupt, own_model is not None, _placed(teacher, world))
    return context, _placed(model, world)


def _placed(model: Any, world: World) -> Any:
    return None if model is None else model.to(world.device, memory_format=torch.channels_last)


def _check_length(saved: checkpoints.Checkpoint, settings: Settings, phases: list[Phase]) -> None:
    phase, before = next(p for p in phases if p.name == saved["progress"]["phase"]), saved["settings"]["epochs"]
    if settings.epochs != before and (phase.name == "finetune" or not phase.lr):
        raise InputError(
            f"cannot resume: --epochs was {before:g} and is now {settings.epochs:g}, "
            "but the supernet has finished training. --finetune-epochs can still change."
        )
