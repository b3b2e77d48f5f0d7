"""Builds the model that a run names, and fits a trained one's head to the run's data."""

from contextlib import nullcontext
from typing import Any

import torch

from zoo.exits import without_exits
from zoo.factory import create_model
from zoo.job.state import Job
from zoo.models.truncated import is_truncated
from zoo.settings import fill
from zoo.supernets import Supernet
from zoo.supernets.elastic import Elastic
from zoo.tasks.images import Images
from zoo.transfer.probing import FOR_A_HEAD, HEAD_LR_SCALE, Sample, fit_head

_OPTIONS = ("pretrained", "weights", "scratch", "seed", "drop_rate", "dropout", "space", "share_weights")


def create_named(job: Job, name: str, side: int | None) -> Any:
    """For the data's classes and channels, at that image size or with None at its own."""
    options: dict[str, Any] = job.context.task.model_options() | {key: getattr(job.settings, key) for key in _OPTIONS}
    options |= {"image_size": side} | ({"space": None} if job.settings.space == "auto" else {})
    torch.manual_seed(job.settings.seed)
    return create_model(name, **options)


def start_from_fitted_head(job: Job) -> None:
    """A random head's first gradients would spoil the trained features. One that knows these classes stays."""
    model, context = without_exits(job.model), job.context
    if not Images.takes(job.data) or job.own.objective.loss:
        return
    if is_truncated(model):  # Its head is so wide that one step at the full rate would undo it.
        job.settings = fill(job.settings, head_lr_scale=HEAD_LR_SCALE)
    if not job.plan and list(model.pretrained_cfg.get("label_names") or ()) == list(job.data.classes):
        return
    sample = Sample(context, FOR_A_HEAD)
    context.placed(model).eval()
    # The BatchNorms of another supernet, or of a model that is calibrated for each width, share their scales.
    if isinstance(model, Elastic) or not (isinstance(model, Supernet) or hasattr(model, "calibrate")):
        for route in getattr(model, "scored_routes", dict)().values() or [None]:  # Each width has its own.
            with model.router.replay(route) if route else nullcontext():
                sample.adapt(model)
    if isinstance(model, Elastic) and model.fresh:  # What a channel is worth shows only on these images.
        model.sort()
    # The route that trains first: the planned one, unless the whole model does.
    routes = model.shortlist() if isinstance(model, Supernet) and not job.settings.warmup_epochs else []
    with model.router.replay(routes[0]) if routes else nullcontext():
        if isinstance(model, Supernet):
            sample.recalibrate(model)
        # A head is fitted at one width, and has still to learn the others.
        if fit_head(model, sample) and not hasattr(model, "scored_routes"):
            job.settings = fill(job.settings, head_lr_scale=HEAD_LR_SCALE)
    model.cpu().train()
