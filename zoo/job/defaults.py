"""The settings that depend on the model, the estimator and the length of the run."""

import math

import torch
from torch import nn

from zoo.errors import InputError
from zoo.job.recipe import estimator_for, for_muon, with_muon
from zoo.models.network import MBConvNetwork
from zoo.models.truncated import is_truncated
from zoo.searching import ESTIMATORS
from zoo.searching.estimators.descent import default_lr
from zoo.settings import Settings, fill
from zoo.supernets import Supernet
from zoo.training.optimizing import MUON
from zoo.training.phase import steps_in

_SGD_FAMILY = ("sgd", "momentum", "nesterov", "lars", "larc", "nlars", "nlarc")
_SGD_LR, _LR = 0.1, 5e-3
_MBCONV_LR, _MBCONV_BATCH, _MBCONV_STEPS = 1.2e-2, 128, 2000  # It falls for smaller batches, and for longer runs.
_STEP_SHARE, _PUBLISHED_SHARE = 0.03, 0.0125  # Of a weight's size: in a run's own model, and in one from other data.
_TRANSFORMER_LR = 2.5e-4
_TRUNCATED = 2.0  # Times the learning rate: the features of a middle stage have further to go.
_ARCH_EVERY = 5  # As in the paper.
_ENOUGH = 60  # Comparisons. A search that would get fewer compares more often.


def shares_weights(settings: Settings) -> bool:
    """Whether the search trains the weights that are kept, as one that compares losses can. The paper's do not."""
    return ESTIMATORS[estimator_for(settings)].measures == "loss"


def _adam_lr(settings: Settings, model: nn.Module, steps: int, trained: bool) -> float:
    """Adam moves each weight by about its learning rate, whatever the gradient."""
    if not trained:
        share = math.sqrt(min(1, settings.batch_size / _MBCONV_BATCH) * min(1, _MBCONV_STEPS / max(1, steps)))
        return max(_LR, _MBCONV_LR * share) if isinstance(model, MBConvNetwork) else _LR
    sizes = [weight.detach().float().square().mean().sqrt() for weight in model.parameters() if weight.ndim > 1]
    published = settings.pretrained or settings.weights
    factor = _TRUNCATED if published and is_truncated(model) else 1
    if not sizes or not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return factor * _TRANSFORMER_LR if published else _LR / 10
    # Before BatchNorm a weight's scale means nothing, so only a step in proportion to it changes the function.
    share = _PUBLISHED_SHARE if published else _STEP_SHARE
    return factor * (min(_LR, share * float(torch.stack(sizes).median())) or _LR)


def with_defaults(settings: Settings, model: nn.Module, samples: int, trained: bool) -> Settings:
    """`samples` is the size of the training split, and `trained` says that the model starts from trained weights."""
    if settings.keep == "last" and settings.patience:
        raise InputError("--patience waits for a better validation, which --keep last ignores: give --keep best too")
    has_whole = isinstance(model, Supernet) and model.whole() is not None
    if has_whole:
        settings = fill(settings, warmup_epochs=settings.epochs / 2)
    settings = fill(settings, **getattr(model, "search_defaults", {}))
    per_epoch = max(1, samples // settings.batch_size)
    settings = settings if trained else with_muon(settings, model)
    if settings.optimizer.lower() == MUON:
        settings = for_muon(settings, steps_in(settings.epochs + (settings.finetune_epochs or 0), per_epoch), trained)
    if settings.optimizer.lower().rpartition("_")[2].startswith(_SGD_FAMILY):
        settings = fill(settings, lr=_SGD_LR / (10 if trained else 1), weight_decay=5e-4)
    lr = _adam_lr(settings, model, steps_in(settings.epochs, per_epoch), trained)
    settings = fill(settings, lr=float(f"{lr:.2g}"), weight_decay=0.05)
    return _for_search(settings, per_epoch, has_whole) if isinstance(model, Supernet) else settings


def _for_search(settings: Settings, per_epoch: int, has_whole: bool) -> Settings:
    settings = fill(settings, estimator=estimator_for(settings), finetune_epochs=8.0)
    settings = fill(settings, search_lr=settings.lr, finetune_lr=settings.lr)
    measures, steered = ESTIMATORS[settings.estimator].measures, settings.latency_loss in (None, "budget")
    if (settings.warmup_epochs or 0) > settings.epochs and (measures != "score" or has_whole):
        raise InputError(f"--warmup-epochs {settings.warmup_epochs:g} is more than --epochs {settings.epochs:g}")
    settings = fill(settings, sharpen=100.0 if steered and measures != "reward" else 1.0)
    if measures == "score":
        return settings
    settings = fill(settings, warmup_epochs=settings.epochs / (10 if measures == "loss" else 4))
    steps = steps_in(settings.epochs, per_epoch) - steps_in(settings.warmup_epochs, per_epoch)
    if measures != "loss":
        settings = fill(settings, arch_every=_ARCH_EVERY)
        return fill(settings, arch_lr=default_lr(steps // settings.arch_every))
    if not steered:
        raise InputError(f"--latency-loss {settings.latency_loss} needs a gradient: give --estimator full too")
    # It still gains as the learning rate falls, and a few hundred validation images would often pick an earlier epoch.
    keep = "best" if settings.patience else "last"
    return fill(settings, keep=keep, arch_every=max(1, min(_ARCH_EVERY, steps // _ENOUGH)))
