"""The stage that trains: a run's phases, and how each hands its weights to the next."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from zoo.costs import Route
from zoo.costs.budget import shown
from zoo.errors import InputError
from zoo.exits import EarlyExits
from zoo.job.defaults import shares_weights
from zoo.job.searching import Architect, Selection
from zoo.job.settling import settle_route
from zoo.job.state import Job
from zoo.job.teaching import whole_teacher
from zoo.runs.folder import SUPERNET, WHOLE
from zoo.searching import ESTIMATORS, Searcher
from zoo.supernets import Supernet
from zoo.training.context import save_trained
from zoo.training.loop import Loop
from zoo.training.phase import Phase, PhaseRunner, steps_in
from zoo.training.scoring import recalibrate, score
from zoo.training.trainer import PhaseTrainer

Found = dict[str, Any]  # What the earlier phases have found. It is in every checkpoint.
State = dict[str, Any] | None  # A resumed runner's.
_COLLAPSED = 0.85  # The share of the blocks that could be left out, and were.


def _given(job: Job, found: Found, resumed: bool) -> nn.Module:
    return job.model


def _weights_alone(job: Job, model: nn.Module, phase: Phase, start: int, state: State) -> PhaseRunner:
    return PhaseTrainer(job.context, model, phase, start, state)


@dataclass(frozen=True)
class Part:
    """A phase, with the `model` that it trains, the `runner` of its steps, and what is done `after` them."""

    phase: Phase
    model: Callable[[Job, Found, bool], nn.Module] = _given
    runner: Callable[[Job, Any, Phase, int, State], PhaseRunner] = _weights_alone
    after: Callable[[Job, Found, Any], None] | None = None


def parts_of(job: Job) -> list[Part]:
    settings, steps = job.settings, partial(steps_in, per_epoch=job.context.per_epoch)
    if not isinstance(job.model, Supernet):
        phase = Phase("train", steps(settings.epochs), settings.lr, all_images=True, final=True)
        return [Part(replace(phase, keeps_start=not isinstance(job.model, EarlyExits)))]  # Its exits may be untrained.
    parts, epochs, warmup = [], settings.epochs, settings.warmup_epochs
    if warmup and job.model.whole() is not None:  # Its warm-up trains the largest network alone.
        parts.append(Part(Phase("whole", steps(warmup), settings.lr), _whole, after=_inherit))
        epochs, warmup = max(0, epochs - warmup), 0
    # Where the search trains the weights that are kept, the learning rate falls only once, in the fine-tuning.
    kept = shares_weights(settings)
    if ESTIMATORS[settings.estimator].measures == "score":
        parts.append(Part(Phase("warmup", steps(epochs), settings.lr)))
        parts.append(Part(Phase("evolve", settings.generations), runner=_selecting, after=_selected))
    else:
        parts.append(Part(Phase("warmup", steps(warmup), settings.lr, decays=not kept)))
        decays = not (kept and settings.finetune_epochs)
        search = Phase("search", steps(epochs) - steps(warmup), settings.search_lr, decays)
        parts.append(Part(search, runner=_searching, after=_searched))
    finetune = Phase("finetune", steps(settings.finetune_epochs), settings.finetune_lr, all_images=kept, final=True)
    return [*parts, Part(finetune, _network_found)]


def train(job: Job, loop: Loop, parts: list[Part]) -> nn.Module:
    """Collective. Returns the last phase's model, at its best."""
    progress, saved = loop.progress, job.saved
    for part in parts[[part.phase.name for part in parts].index(progress.phase) if saved else 0 :]:
        model = job.context.placed(part.model(job, progress.found, saved is not None))
        if saved:
            model.load_state_dict(saved["model"])
        else:
            progress.phase, progress.phase_step = part.phase.name, 0
        with closing(part.runner(job, model, part.phase, progress.phase_step, saved and saved["learner"])) as runner:
            loop.run(part.phase, runner)
        if part.after:
            part.after(job, progress.found, runner)
        del runner  # With its wrapper and optimizer, before the next phase makes its own.
        saved = None
    assert progress.best is not None
    model.load_state_dict(progress.best["weights"])
    return model


def _whole(job: Job, found: Found, resumed: bool) -> nn.Module:
    return job.model.whole()


def _inherit(job: Job, found: Found, runner: PhaseRunner) -> None:
    # Each rank's BatchNorm has seen its own images, and a checkpoint holds only the first rank's.
    context, whole = job.context, runner.model
    context.reseed("whole")
    recalibrate(context, whole)
    found["whole_accuracy"] = (result := score(context, whole, context.data.val)).accuracy
    job.console.say(f"The whole model: val {result}")
    job.world.on_rank0(lambda: save_trained(context, whole, job.folder / WHOLE))
    job.model.inherit(whole)


def _searching(job: Job, supernet: Supernet, phase: Phase, start: int, state: State) -> PhaseRunner:
    context = job.context
    return PhaseTrainer(context, supernet, phase, start, state, partial(Architect, context, supernet, phase))


def _selecting(job: Job, supernet: Supernet, phase: Phase, start: int, state: State) -> PhaseRunner:
    return Selection(job.context, supernet, phase, state)


def _searched(job: Job, found: Found, runner: Any) -> None:
    _keep_search(job, found, runner.architect.searcher)


def _selected(job: Job, found: Found, runner: Selection) -> None:
    _keep_search(job, found, runner.searcher)


def _keep_search(job: Job, found: Found, searcher: Searcher) -> None:
    """The supernet is saved with the merits, from which `zoo export` takes networks for other budgets."""
    supernet = job.model
    try:
        supernet.merits = searcher.merits()
    except FloatingPointError:
        raise InputError("the loss was not finite in any architecture step. Lower --lr, or give --amp off.") from None
    if calibrate := getattr(type(supernet), "calibrate", None):  # It holds the statistics of all its networks.
        context = job.context
        with closing(context.training(context.data.train, "calibrate", plain=True)) as batches:
            recalibrate(context, supernet, batches, calibrate)
    route, found["overruled_by"] = settle_route(job)
    found["path"], found["decided_by"] = [route[name] for name in supernet.gates()], searcher.decided_by()
    found["expected_cost"] = shown(searcher.expected_cost(), searcher.costs.unit)
    _warn_of_collapse(job, supernet, route)
    job.world.on_rank0(lambda: save_trained(job.context, supernet, job.folder / SUPERNET))


def _warn_of_collapse(job: Job, supernet: Supernet, route: Route) -> None:
    empty = {
        name: [all(isinstance(part, nn.Identity) for part in parts) and bool(parts) for parts in gate.branches()]
        for name, gate in supernet.gates().items()
    }
    zeros, table = [row[route[name]] for name, row in empty.items() if any(row)], supernet.cost_table
    if len(zeros) > 1 and sum(zeros) >= _COLLAPSED * len(zeros):
        smallest = min((cost for row in table.marginals().values() for cost in row if cost), default=0)
        if supernet.latency_loss != "budget":
            advice = "This latency loss pulls down at any budget: lower --latency-weight, or use --latency-loss budget."
        elif supernet.budget and table(route) + 2 * smallest <= supernet.budget.amount:
            advice = "The budget has room for more: search for longer."
        else:
            advice = "Raise the budget."
        job.console.warn(
            f"the search has collapsed: it leaves out {sum(zeros)} of the {len(zeros)} blocks that it may. {advice}"
        )


def route_found(supernet: Supernet, found: Found) -> dict[str, int]:
    return dict(zip(supernet.gates(), found["path"], strict=True))


def _network_found(job: Job, found: Found, resumed: bool) -> nn.Module:
    """With inherited weights and its own statistics. A whole model that was trained first becomes its teacher."""
    context = job.context
    network = context.placed(job.model.subnet(route_found(job.model, found)))
    job.model.cpu()
    if not resumed:
        context.reseed("export")
        recalibrate(context, network)
    if "whole_accuracy" in found and job.settings.distill and not job.teacher:
        job.teacher = context.placed(job.world.broadcast_from_rank0(lambda: whole_teacher(job.folder, job.data)))
    return network
