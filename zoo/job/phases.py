"""Takes a run through its phases, and hands the weights from each phase's model to the next."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.elastic import Elastic
from zoo.job import finish
from zoo.job.teaching import whole_teacher
from zoo.models.searchable import Searchable
from zoo.nas.strategies import STRATEGIES
from zoo.runs.checkpoints import Checkpoint
from zoo.runs.folder import SUPERNET, WHOLE
from zoo.training.context import Context, save_trained
from zoo.training.loop import Loop
from zoo.training.phase import Phase
from zoo.training.scoring import recalibrate, score
from zoo.training.trainer import PhaseTrainer
from zoo.util.console import Console


def train(
    context: Context,
    loop: Loop,
    first: Any,
    phases: list[Phase],
    folder: Path,
    saved: Checkpoint | None,
    console: Console,
) -> nn.Module:
    """Collective. `first` is the model that the run was given. Returns that of the last phase, at its best."""
    progress, world = loop.progress, context.world
    for phase in phases[[phase.name for phase in phases].index(progress.phase) if saved else 0 :]:
        model = first
        if phase.name == "whole":
            model = first.subnet([len(row) - 1 for row in first.costs()])
        elif phase.name == "finetune":
            model = first.subnet(progress.found["path"]) if saved else _export(context, loop, first, folder, console)
            if phases[0].name == "whole" and context.settings.distill and not context.teacher:
                teacher: Any = world.broadcast_from_rank0(lambda: whole_teacher(folder, context.data))
                context.teacher = teacher.to(world.device, memory_format=torch.channels_last)
        model.to(memory_format=torch.channels_last)
        if saved:
            model.load_state_dict(saved["model"])
        else:
            progress.phase, progress.phase_step = phase.name, 0
        state, saved = saved and saved["learner"], None
        searches = isinstance(model, Searchable)
        make_runner = STRATEGIES[context.settings.estimator].runner if searches else PhaseTrainer
        with closing(make_runner(context, model, phase, progress.phase_step, state)) as runner:
            loop.run(phase, runner)
        del runner  # With its wrapper and optimizer, before the next phase makes its own.
        if phase.name == "whole":
            _keep_whole(context, loop, first, model, folder, console)
    assert progress.best is not None
    model.load_state_dict(progress.best["weights"])
    return model


def _keep_whole(
    context: Context, loop: Loop, supernet: Elastic, whole: nn.Module, folder: Path, console: Console
) -> None:
    # Each rank's BatchNorm has seen its own images, and a checkpoint holds only the first rank's.
    context.reseed("whole")
    recalibrate(context, whole)
    accuracy = loop.progress.found["whole_accuracy"] = score(context, whole, context.data.val).accuracy
    console.say(f"The whole model: val accuracy {accuracy:.2%}")
    context.world.on_rank0(lambda: save_trained(context, whole, folder / WHOLE))
    supernet.inherit(whole)


def _export(context: Context, loop: Loop, supernet: Searchable, folder: Path, console: Console) -> nn.Module:
    path = supernet.likeliest_path(supernet.target_ms)
    with torch.no_grad():
        expected = float(supernet.router.expected_cost()) + supernet.fixed_cost
    loop.progress.found |= {"path": path, "expected_cost": expected}
    finish.warn_of_collapse(console, supernet, path)
    context.world.on_rank0(lambda: save_trained(context, supernet, folder / SUPERNET))
    network = supernet.subnet(path).to(memory_format=torch.channels_last)
    supernet.cpu()
    context.reseed("export")
    recalibrate(context, network)
    return network
