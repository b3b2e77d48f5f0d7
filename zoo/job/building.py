"""The stage that builds the model, settles the settings that depend on it, tries it, and prices a supernet."""

from dataclasses import replace
from typing import Any

from torch import nn

from zoo.costs import Budget
from zoo.errors import InputError, naming
from zoo.extraction.copying import copy_of
from zoo.job.checking import check_model, try_model
from zoo.job.creating import create_named, start_from_fitted_head
from zoo.job.defaults import shares_weights, with_defaults
from zoo.job.exits import with_exits
from zoo.job.planning import PLANNERS
from zoo.job.recipe import is_trained
from zoo.job.state import Job
from zoo.job.teaching import named_teacher
from zoo.models.network import Network
from zoo.models.space import SMALL_IMAGES
from zoo.settings import Settings, fill, flag
from zoo.supernets import Supernet
from zoo.supernets.custom import Custom
from zoo.supernets.elastic import make_elastic
from zoo.supernets.pricing import price_search

_BUDGET_SHARE = 0.4  # Of the way from the cheapest network to the costliest.


def build_model(job: Job) -> None:
    """Collective. Rank 0 builds the model and sends it, since only its machine need have the weights and the table.

    The user's own modules are not sent: each rank wraps its copy, and takes rank 0's costs.
    """
    world = job.world
    with world.raise_on_all_ranks():
        own: Any = None if job.own.model is None else _wrap(job.own.model, job)
        own = PLANNERS[job.plan["planner"]].build(job) if job.own.entrants else own

    def build() -> tuple[Any, ...]:
        make = PLANNERS[job.plan["planner"]].build if job.plan else _create
        job.model = make(job) if own is None else own
        job.model = with_exits(job)
        _prepare(job, job.origin.trained if own is None else is_trained(own))
        if job.origin.trained and not job.saved:
            start_from_fitted_head(job)
        costs = own.cost_table.to_dict() if isinstance(own, Supernet) else None
        return job.model if own is None else None, costs, job.settings, job.teacher

    built, costs, job.settings, job.teacher = world.broadcast_from_rank0(build)
    job.model = built if own is None else own
    if costs:
        own.price(costs)
        _set_budget(own, job.settings)
    _take_normalisation(job)
    job.context.placed(job.model)
    if job.teacher:
        job.context.placed(job.teacher)


def _wrap(model: nn.Module, job: Job) -> Supernet:
    if isinstance(model, Supernet):
        raise InputError(
            f"this {type(model).__name__} is one of the zoo's supernets, not modules of your own. Save it with "
            "zoo.save_model and run zoo train --model FOLDER, or search it in your own loop with zoo.Searcher."
        )
    task = job.context.task
    try_model(copy_of(model).cpu(), task)
    return Custom(model, task.example()[0], job.settings.seed)


def _create(job: Job) -> nn.Module:
    """The model that the flags name. One that is to be searched and is no supernet is made one, to be pruned."""
    origin, shape = job.origin, job.context.task.model_options()
    if job.settings.model == "proxyless" and not origin.saved:
        if job.settings.space in (None, "auto"):
            job.settings = replace(job.settings, space="small" if shape["image_size"] <= SMALL_IMAGES else "imagenet")
        if not origin.trained:  # Weights from a file decide that themselves.
            job.settings = fill(job.settings, share_weights=shares_weights(job.settings))
    settings = job.settings
    model = create_named(job, settings.model, shape["image_size"])
    if isinstance(model, Supernet):
        model.start_search(origin.trained)
    elif origin.prunes:
        with naming(settings.model):
            model = make_elastic(model, image_size=shape["image_size"], seed=settings.seed)
    elif isinstance(model, Network) and not origin.trained:
        model.start_small()
    return model


def _take_normalisation(job: Job) -> None:
    """Trained weights expect their own."""
    if job.data.preprocessing() and job.origin.scaled:
        cfg = job.model.pretrained_cfg
        job.data = replace(job.data, mean=tuple(cfg["mean"]), std=tuple(cfg["std"]))


def _prepare(job: Job, trained: bool) -> None:
    """On rank 0."""
    model = job.model
    job.settings = with_defaults(job.settings, model, len(job.data.train), trained)
    job.settings = settings = replace(job.settings, image_size=job.data.image_size)
    check_model(model, settings, job.context.task, job.world.size)
    _take_normalisation(job)
    job.teacher = named_teacher(settings.teacher, job.data, job.console) if settings.teacher else None
    if job.saved:
        _check_same_model(job.saved["facts"], facts_of(job))
    if not isinstance(model, Supernet):
        return
    if job.saved:
        model.price(job.saved["costs"])
    elif not job.plan.get("timing"):  # A plan that has timed its outlines has timed their supernet alike.
        macs, device = settings.target_macs is not None, job.world.device.type
        price_search(model, settings.latency_table, macs, settings.runtime, device, job.console.say)
    job.settings = _set_budget(model, settings)


def _set_budget(model: Supernet, settings: Settings) -> Settings:
    unit = model.cost_table.unit
    own, other = ("target_ms", "target_macs") if unit == "ms" else ("target_macs", "target_ms")
    if getattr(settings, other) is not None:
        raise InputError(f"this table is in {model.cost_unit}, so the budget is {flag(own)}, not {flag(other)}")
    if (target := getattr(settings, own)) is None:
        cheapest, costliest = model.cost_range()
        exact = cheapest + _BUDGET_SHARE * (costliest - cheapest)
        target = rounded if cheapest <= (rounded := float(f"{exact:.3g}")) <= costliest else exact
    model.steer(Budget.from_shown(target, unit), settings.latency_loss or "budget", settings.latency_weight)
    model.best_route(model.budget)  # Raises if the frozen choices alone exceed it.
    return fill(settings, **{own: target}, latency_loss=model.latency_loss, latency_weight=model.latency_weight)


def facts_of(job: Job) -> dict[str, str]:
    """What a resumed run's model must share with the one that the run began with."""
    recipes = [module.zoo_recipe for module in job.model.modules() if hasattr(module, "zoo_recipe")]
    facts = {"architecture": recipes[0].architecture if recipes and job.own.model is None else "the user's own"}
    if job.teacher:
        facts["teacher"] = job.teacher.digest()
    if (blocks := getattr(job.model, "architecture", None)) is not None:
        facts["blocks"] = str(blocks)
    return facts | {name: str(tuple(parameter.shape)) for name, parameter in job.model.named_parameters()}


def _check_same_model(saved: dict[str, str], facts: dict[str, str]) -> None:
    for key in saved | facts:
        if saved.get(key) != facts.get(key):
            raise InputError(
                f"cannot resume: the model has changed. Its {key} was {saved.get(key, 'absent')} "
                f"and is now {facts.get(key, 'absent')}. Restore it, or give another --output folder."
            )
