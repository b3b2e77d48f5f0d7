"""A run from start to end. Rank 0 reads the config, the checkpoint and the table, and tells the others."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.data import Data, steps_per_epoch
from zoo.errors import InputError
from zoo.job import finish, prepare
from zoo.job.finish import Result
from zoo.models.searchable import Searchable
from zoo.nas.custom import Custom
from zoo.nas.evolution import Evolution
from zoo.runs import checkpoints, config
from zoo.runs.folder import claim, run_around
from zoo.settings import Settings
from zoo.training import signals
from zoo.training.console import Console
from zoo.training.context import Context
from zoo.training.learner import Learner
from zoo.training.loop import Loop
from zoo.training.plan import Phase, make_phases, resolve
from zoo.training.scoring import recalibrate
from zoo.training.world import World
from zoo.util.files import write_whole

Saved = dict[str, Any] | None


def run_job(world: World, flags: dict[str, Any], own_model: nn.Module | None = None, quiet: bool = False) -> Result:
    """Collective. Bad input raises `InputError` on every rank, and a signal `Stopped`."""
    console = Console(speaks=world.rank == 0 and not quiet)
    with ExitStack() as stack:
        folder, settings, saved = world.from_first(lambda: _open_run(stack, flags, console))
        world.use(settings.device)
        world.on_first(lambda: prepare.check_settings(settings, world))
        context, model = _set_up(world, settings, own_model, saved, console)
        settings, data = context.settings, context.data
        phases = make_phases(settings, context.per_epoch, isinstance(model, Searchable))
        world.connect(settings.timeout)
        finish.announce(console, context, model, phases, folder, saved)

        stack.enter_context(signals.deferred())
        world.on_first(lambda: _write_inputs(folder, settings, model))
        constants = {
            "settings": config.stored(settings),
            "data": data.identity,
            "facts": prepare.facts_of(model),
            "costs": prepare.stored_costs(model),
            "cost_unit": getattr(model, "cost_unit", None),
        }
        loop = stack.enter_context(closing(Loop(context, console, folder, constants, saved)))
        first_step = loop.progress.step
        console.start(first_step, sum(phase.steps for phase in phases))
        network = _train(context, loop, model, phases, folder, saved, console)
        console.stop()
        return finish.finish(context, console, folder, network, model, loop, first_step)


def _open_run(stack: ExitStack, flags: dict[str, Any], console: Console) -> tuple[Path, Settings, Saved]:
    given = config.with_config(flags)
    if "data" not in given and "model" in given and (run := run_around(Path(given["model"]).expanduser())):
        # With its seed, the same images are held out again: the weights have seen the others.
        earlier = config.read_config(str(run / "config.yaml"))
        given = {name: earlier[name] for name in ("data", "seed", "skip_corrupt") if name in earlier} | given
    settings = Settings(**given)
    if settings.config and settings.output:
        mine, output = Path(settings.config).expanduser().resolve(), Path(settings.output).expanduser().resolve()
        if mine == output / "config.yaml" and not any(output.glob("checkpoints/step-*")):
            raise InputError(f"the run would write over {settings.config}. Rename that file, or give another --output.")
    folder = stack.enter_context(claim(settings.output, settings.model, settings.resume))
    saved = checkpoints.load_newest(folder, console.warn) if settings.resume else None
    if saved:
        settings, changes = config.resumed(saved["settings"], given)
        if saved["progress"]["phase"] in ("evolve", "finetune") and settings.epochs != saved["settings"]["epochs"]:
            raise InputError(
                f"cannot resume: --epochs was {saved['settings']['epochs']:g} and is now {settings.epochs:g}, "
                "but the supernet has finished training. --finetune-epochs can still change."
            )
        for change in changes:
            console.warn(change)
    return folder, settings, saved


def _set_up(
    world: World, settings: Settings, own_model: nn.Module | None, saved: Saved, console: Console
) -> tuple[Context, Any]:
    kind = world.from_first(lambda: prepare.kind_of(settings, console) if own_model is None else prepare.Kind(True))
    data = prepare.open_data(settings, kind, world, saved)
    if data.notice:
        console.say(data.notice)
    with world.together():  # The user's own classes need not survive pickling, so each rank wraps its copy.
        model: Any = None if own_model is None else Custom(own_model, settings.seed)

    def on_first() -> tuple[Any, Settings, Any]:
        built, given = (model, settings) if model is not None else prepare.build_model(settings, kind, data)
        given = resolve(given, steps_per_epoch(data.train, given.batch_size), kind.searches, kind.trained)
        prepare.try_model(built, given, data, world)
        if saved:
            prepare.check_same_model(saved["facts"], built)
        if kind.searches:
            prepare.price(built, given, data, world, saved, console)
            given = prepare.set_budget(built, given)
        return (
            None if built is model else built,
            replace(given, image_size=data.image_size),
            prepare.stored_costs(model),
        )

    built, settings, costs = world.from_first(on_first)
    if model is None:
        model = built
    else:
        prepare.price(model, settings, data, world, {"costs": costs}, console)
        prepare.set_budget(model, settings)
    data = _normalised_for(model, kind, settings, data)
    context = Context(settings, world, data, set(saved["corrupt"] if saved else ()), own_model is not None)
    return context, model.to(world.device, memory_format=torch.channels_last)


def _normalised_for(model: Any, kind: prepare.Kind, settings: Settings, data: Data) -> Data:
    """Trained weights expect the normalisation that they were trained with."""
    if settings.pretrained or (kind.saved and kind.trained):
        return replace(data, mean=tuple(model.pretrained_cfg["mean"]), std=tuple(model.pretrained_cfg["std"]))
    return data


def _write_inputs(folder: Path, settings: Settings, model: Any) -> None:
    write_whole(folder / "config.yaml", config.format_config(settings))
    if (table := getattr(model, "latency_table", None)) is not None:
        table.save(folder / "latency.json")


def _train(
    context: Context, loop: Loop, model: Any, phases: list[Phase], folder: Path, saved: Saved, console: Console
) -> nn.Module:
    """Returns the model of the last phase, with its best weights."""
    progress = loop.progress
    for phase in phases[[phase.name for phase in phases].index(progress.phase) if saved else 0 :]:
        if phase.name == "finetune":
            model = model.subnet(progress.found["path"]) if saved else _export(context, loop, model, folder, console)
            model.to(memory_format=torch.channels_last)
        if saved:
            model.load_state_dict(saved["model"])
        else:
            progress.phase, progress.phase_step = phase.name, 0
        state, saved = saved and saved["learner"], None
        if phase.name == "evolve":
            learner: Learner | Evolution = Evolution(context, model, state)
        else:
            learner = Learner(context, model, phase, progress.phase_step, state)
        with closing(learner):
            loop.run(phase, learner)
        del learner  # With its wrapper and optimizer, before the next phase makes its own.
    assert progress.best is not None
    model.load_state_dict(progress.best["weights"])
    return model


def _export(context: Context, loop: Loop, supernet: Searchable, folder: Path, console: Console) -> nn.Module:
    path = supernet.likeliest_path(supernet.target_ms)
    with torch.no_grad():
        expected = float(supernet.router.expected_cost()) + supernet.fixed_cost
    loop.progress.found = {"path": path, "expected_cost": expected}
    finish.warn_of_collapse(console, supernet, path)
    context.world.on_first(lambda: finish.save(context, supernet, folder / "supernet"))
    network = supernet.subnet(path).to(memory_format=torch.channels_last)
    supernet.cpu()
    context.reseed("export")
    recalibrate(context, network)
    return network
