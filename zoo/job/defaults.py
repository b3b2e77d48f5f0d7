"""The settings that depend on the model and the data, and the phases that follow from them."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from zoo.elastic import Elastic
from zoo.errors import InputError
from zoo.job.prepare import Kind
from zoo.models.network import MBConvNetwork
from zoo.models.searchable import Searchable
from zoo.nas.strategies import SHORT_RUN, STRATEGIES, default_estimator
from zoo.settings import Settings, fill
from zoo.training.phase import Phase, steps_in

_SAMPLE_EPOCHS = 7.0, 6.0  # The built-in sample is for a first try, which should not take long.
_ELASTIC_BATCH = 64  # People cut a trained model when they have few images, and then steps are what is short.
_SGD_FAMILY = ("sgd", "momentum", "nesterov", "lars", "larc", "nlars", "nlarc")
_SGD_RATE, _RATE = 0.1, 5e-3
_MBCONV_RATE = 1.2e-2  # At batch 128, in a short run.
_STEP_SHARE = 0.03  # Of a trained weight's size.


def for_kind(settings: Settings, kind: Kind, given: Collection[str]) -> Settings:
    """The defaults that a new run needs before it opens its data. `given` names the settings that the user chose."""
    if kind.elastic:
        return settings if "batch_size" in given else replace(settings, batch_size=_ELASTIC_BATCH)
    planned = {"epochs", "warmup_epochs", "finetune_epochs", "estimator"}.intersection(given)
    if kind.searches and settings.data in (None, "sample") and not planned:
        return replace(settings, epochs=_SAMPLE_EPOCHS[0], finetune_epochs=_SAMPLE_EPOCHS[1])
    return settings


def _adam_rate(settings: Settings, model: nn.Module, per_epoch: int, trained: bool) -> float:
    """Adam moves each weight by about its rate, whatever the gradient."""
    if not trained:
        short = isinstance(model, MBConvNetwork) and steps_in(settings.epochs, per_epoch) <= SHORT_RUN
        return max(_RATE, _MBCONV_RATE * min(1, math.sqrt(settings.batch_size / 128))) if short else _RATE
    sizes = [weight.detach().float().square().mean().sqrt() for weight in model.parameters() if weight.ndim > 1]
    if not sizes or not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return _RATE / 10
    # Before BatchNorm a weight's scale means nothing, so only a step in proportion to it changes the function.
    return min(_RATE, _STEP_SHARE * float(torch.stack(sizes).median())) or _RATE


def with_defaults(settings: Settings, model: nn.Module, per_epoch: int, trained: bool, cut: bool = False) -> Settings:
    """`trained` says that the model starts from trained weights, and `cut` that it has just been made elastic."""
    if settings.keep == "last" and settings.patience:
        raise InputError("--patience waits for a better validation, which --keep last ignores: give --keep best too")
    if settings.optimizer.lower().rpartition("_")[2].startswith(_SGD_FAMILY):
        settings = fill(settings, lr=_SGD_RATE / (10 if trained else 1), weight_decay=5e-4)
    settings = fill(settings, lr=float(f"{_adam_rate(settings, model, per_epoch, trained):.2g}"), weight_decay=0.05)
    if not isinstance(model, Searchable):
        return settings
    settings = fill(settings, estimator=default_estimator(settings, per_epoch), finetune_epochs=8.0)
    settings = fill(settings, search_lr=settings.lr, finetune_lr=settings.lr)
    if isinstance(model, Elastic):
        settings = fill(settings, warmup_epochs=settings.epochs / 2 if cut else 0.0, keep="best")
    if (settings.warmup_epochs or 0) > settings.epochs and (settings.estimator != "evolution" or cut):
        raise InputError(f"--warmup-epochs {settings.warmup_epochs:g} is more than --epochs {settings.epochs:g}")
    return STRATEGIES[settings.estimator].with_defaults(settings, per_epoch)


def make_phases(settings: Settings, model: nn.Module, per_epoch: int) -> list[Phase]:
    if not isinstance(model, Searchable):
        return [Phase("train", steps_in(settings.epochs, per_epoch), settings.lr)]
    strategy, whole = STRATEGIES[settings.estimator], []
    if isinstance(model, Elastic) and settings.warmup_epochs:  # Its warm-up trains the largest network alone.
        whole = [Phase("whole", steps_in(settings.warmup_epochs, per_epoch), settings.lr)]
        settings = replace(settings, epochs=max(0, settings.epochs - settings.warmup_epochs), warmup_epochs=0)
    return [*whole, *strategy.phases(settings, per_epoch), strategy.finetuning(settings, per_epoch)]
