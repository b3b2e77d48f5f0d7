"""`--space auto`: the plan that chooses an outline on the data, and then searches inside it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from router.handshake import local_models
from zoo.costs.budget import SHOWN
from zoo.errors import InputError
from zoo.factory import create_model
from zoo.job.racing import budget_of, check_trainable, open_track, planned, tell_of_data
from zoo.job.recipe import with_muon
from zoo.job.repeating import earlier_plan, made_for
from zoo.job.state import Job
from zoo.models.network import Network
from zoo.models.space import SMALL_IMAGES
from zoo.outlines.choosing import Choice, Chooser
from zoo.outlines.halving import Entrant, Standings
from zoo.outlines.scaling import Scaler
from zoo.outlines.trials import Track
from zoo.searching.merit import prior_merits
from zoo.settings import fill, flag
from zoo.supernets.pricing import setup_for

PAPERS_OUTLINE = "the ProxylessNAS paper's MBConv space"
_SEARCH_SHARE = 0.1  # Of the epochs, in which the supernet trains. The network found has the rest.
_FINETUNE = 8.0  # Epochs, where the user has set the supernet's.
_COMPARISONS = 40  # Each takes as long as a step or two, and the supernet has few choices.
_RACE, _KNEE, _PAPERS = 0.8, 0.5, 0.5  # What each part of the race costs, in final trainings.
_DECISIVE = ("data", "image_size", "seed", "target_ms", "target_macs")
# These flags belong to the paper's supernet, and without a --space they ask for it.
_ONLY_THE_PAPERS = ("latency_table", "share_weights")
_THE_PAPERS = (*_ONLY_THE_PAPERS, "latency_loss", "latency_weight", "arch_lr")


class Outlining:
    """Plans the default search."""

    def applies(self, job: Job) -> bool:
        settings = job.settings
        if job.own.model is not None or settings.model != "proxyless" or job.origin.trained:
            return False
        if settings.space is None:
            return not settings.given.intersection(_THE_PAPERS) and settings.estimator in (None, "compare")
        return settings.space == "auto"

    def plan(self, job: Job) -> dict[str, Any]:
        if earlier := job.world.broadcast_from_rank0(
            lambda: earlier_plan(job.settings, made_for(job.settings, _DECISIVE)) if job.settings.space else None
        ):
            job.console.say(f"The outline is that of the run which {job.settings.config} is from.")
            return earlier
        settings, shape = job.settings, job.context.task.model_options()
        for name in settings.given.intersection(_ONLY_THE_PAPERS):
            raise InputError(f"{flag(name)} needs a fixed space: give --space small, --space imagenet or a space file")
        if settings.drop_rate is not None:
            raise InputError("--drop-rate needs a network with stochastic depth, and proxyless has none")
        side, budget, chosen = shape["image_size"], budget_of(settings), _lengths(job)
        setup = None if settings.target_macs else setup_for(side, job.world.device.type, settings.runtime)
        scaler = Scaler(shape["in_chans"], side, shape["num_classes"], len(job.data.train), setup)
        chooser, settings = Chooser(job.world, scaler), fill(settings, **chosen)
        typical = chooser.typical(budget)
        chosen["optimizer"] = with_muon(settings, scaler.network(typical)).optimizer  # Whichever outline wins.
        with job.world.raise_on_all_ranks(), local_models():
            check_trainable(job, settings, _supernet(job, str(typical), shape))
        cost = _RACE + _KNEE * (budget is None) + _PAPERS * (side > SMALL_IMAGES)
        choice = chooser.choose(track := open_track(job, settings, scaler.network(typical), cost), budget)
        papers = side > SMALL_IMAGES and track.informs and _papers_wins(job, scaler, track, choice, shape)
        summary = {
            "outline": PAPERS_OUTLINE if papers else choice.outline.describe(side),
            "outline_network": None if papers else str(choice.layout),
            "decided_by": "data" if papers else choice.decided_by,
            "flip": choice.flip,
            "turn": choice.turn,
            "trial_unit": SHOWN[scaler.unit][0],
            "trials": choice.tried,
            "sizes": choice.sizes,
        }
        _tell(job, summary, choice, knee=budget is None)
        chosen |= {"space": "auto", "flip": choice.flip, "turn": choice.turn, "runtime": setup and setup.runtime}
        chosen[f"target_{scaler.unit}"] = choice.budget.shown
        chosen = {name: value for name, value in chosen.items() if value is not None}
        plan = {"settings": chosen, "summary": summary, "cost": None if papers else choice.cost}
        return plan | {"made_for": made_for(replace(fill(job.settings, **chosen), image_size=side), _DECISIVE)}

    def build(self, job: Job) -> nn.Module:
        supernet = _supernet(job, job.plan["summary"]["outline_network"], job.context.task.model_options())
        supernet.measured_ms = job.plan["cost"]
        supernet.start_search(trained=False)
        return supernet


def _supernet(job: Job, layout: str | None, shape: dict[str, Any]) -> Any:
    """The one around this layout, or with none the paper's."""
    torch.manual_seed(job.settings.seed)
    options: dict[str, Any] = shape | {"seed": job.settings.seed, "dropout": job.settings.dropout}
    if layout:
        return create_model("convnet_supernet", layout=layout, **options)
    return create_model("proxyless", space="imagenet", share_weights=True, **options)


def _lengths(job: Job) -> dict[str, Any]:
    settings, (chosen, epochs) = job.settings, planned(job)
    if "epochs" in settings.given | settings.chosen:
        return chosen | {"finetune_epochs": _FINETUNE}
    finetune = round((1 - _SEARCH_SHARE) * epochs, 1) if settings.finetune_epochs is None else settings.finetune_epochs
    searched = float(f"{finetune * _SEARCH_SHARE / (1 - _SEARCH_SHARE):.2g}") or epochs
    steps = searched * (len(job.data.train) // fill(settings, **chosen).batch_size)
    chosen["arch_every"] = max(1, min(5, int(0.9 * steps / _COMPARISONS)))
    return chosen | {"epochs": searched + (settings.warmup_epochs or 0), "finetune_epochs": finetune}


def _papers_wins(job: Job, scaler: Scaler, track: Track, choice: Choice, shape: dict[str, Any]) -> bool:
    """Races the winner against the network that the prior picks from the paper's space, if one fits the budget."""

    def pick() -> tuple[str, float] | None:
        with local_models():
            supernet = _supernet(job, None, shape)
        supernet.price(scaler.setup)
        if (table := supernet.cost_table).range()[0] > choice.budget.amount:
            return None
        route = table.best(prior_merits(supernet.sizes()), choice.budget)
        return str(supernet.space.architecture([route[name] for name in supernet.gates()])), table(route)

    def network(architecture: str) -> nn.Module:
        (fresh := Network(architecture, scaler.classes, scaler.channels)).start_small()
        return fresh

    if (picked := job.world.broadcast_from_rank0(pick)) is None:
        return False
    won = next(row for row in choice.tried if row["won"])
    ours = Entrant(f"{won['name']}, at full width", choice.cost, prior=1e-9)  # It keeps its place in a tie.
    papers = Entrant(PAPERS_OUTLINE, picked[1])
    track.run({ours: partial(scaler.network, choice.layout), papers: partial(network, picked[0])}, 1)
    winner, won["won"] = Standings([ours, papers]).winner(), False
    choice.tried += [entrant.row(scaler.unit, entrant is winner) for entrant in (ours, papers)]
    return winner is papers


def _tell(job: Job, summary: dict[str, Any], choice: Choice, knee: bool) -> None:
    why = f"the {summary['decided_by']}"
    if choice.learnt is None:
        why += ", since the run is too short for trials"
    elif choice.learnt and summary["decided_by"] == "prior":
        why += ", since the trials could not tell it from the next best"
    job.console.say(f"Outline: {summary['outline']}. Chosen by {why}.")
    tell_of_data(job, choice.learnt, choice.flip, choice.turn)
    if knee:
        what = "the knee of the accuracy and latency curve" if choice.sizes else "a usual size"
        job.console.say(f"No budget was given, so it is {choice.budget}: {what}. --target-ms sets another.")
