"""A run's recipe: the optimizer for fresh weights and, where a plan sets them, the batch and the length."""

import math
from typing import Any

from torch import nn

from zoo.settings import Settings, fill
from zoo.training.muon import normalised_filters
from zoo.training.optimizing import MUON

_TUNED = {"optimizer", "lr", "search_lr", "finetune_lr", "momentum", "weight_decay", "decay_all"}
_MUON_LR, _MUON_STEPS = 0.13, 1250  # The learning rate falls for longer runs.
_IMAGES = 160_000  # That a planned run trains on, within these numbers of epochs:
_LEAST_EPOCHS, _MOST_EPOCHS = 10, 200
_TRIED = 20  # Batches.
_STEPS_PER_EPOCH = 48
# A fine-tuning's forward MACs in all, and its least epochs: on a CPU (two minutes of a core), and on a GPU.
_TUNING = {False: (1.8e12, 3), True: (2e14, 10)}
_MOST_TUNING = 30
_SEARCH_SHARE, _COMPARISONS = 0.2, 5  # The supernet trains for this share of it, so that its other networks are usable.


def is_trained(model: nn.Module) -> bool:
    """Whether a BatchNorm of the user's model has seen more than a shape check. Published weights may count none."""
    norms: list[Any] = [module for module in model.modules() if getattr(module, "running_mean", None) is not None]
    return any(norm.running_mean.any() and not 0 < getattr(norm, "num_batches_tracked", 0) < _TRIED for norm in norms)


def with_muon(settings: Settings, model: nn.Module) -> Settings:
    """Muon, if most layers are convolutions before a BatchNorm, and no flag tunes another optimizer."""
    matrices = sum(weight.ndim > 1 for weight in model.parameters())
    suits = 2 * len(normalised_filters(model)) >= matrices > 0
    return fill(settings, optimizer=MUON) if suits and not _TUNED & settings.given else settings


def for_muon(settings: Settings, steps: int, trained: bool) -> Settings:
    lr = _MUON_LR * min(1.0, (_MUON_STEPS / max(1, steps)) ** 0.3) / (10 if trained else 1)
    return fill(settings, lr=float(f"{lr:.2g}"), momentum=0.6, schedule="linear")


def estimator_for(settings: Settings) -> str:
    """The gates' gradient, where a flag that only it reads is given. Progressive shrinking needs one long phase."""
    tuned = settings.latency_loss not in (None, "budget") or (settings.arch_lr, settings.latency_weight) != (None, None)
    return settings.estimator or ("full" if tuned else "evolution" if settings.routes == "shrinking" else "compare")


def planned_batch(settings: Settings, samples: int, ranks: int) -> int:
    """Few images gain from the noise of small batches. Many gain from large ones, as each step has its overhead."""
    size = min(2 ** min(8, max(6, round(math.log2(samples / _STEPS_PER_EPOCH)))), max(8, samples // 4))
    return max(size, 8 * ranks * settings.accumulate)


def planned_epochs(samples: int) -> float:
    return float(min(_MOST_EPOCHS, max(_LEAST_EPOCHS, round(_IMAGES / samples))))


def fine_tuning_lengths(settings: Settings, samples: int, macs: float, on_gpu: bool, searches: bool) -> dict[str, Any]:
    """For trained weights of so many MACs. A flag that tunes the search leaves it its usual phases."""
    work, least = _TUNING[on_gpu]
    epochs = float(min(_MOST_TUNING, max(least, round(work / (macs * samples)))))
    if not searches:
        has_budget = settings.given & {"target_ms", "target_macs"}  # But no block to prune.
        return {"epochs": settings.finetune_epochs if has_budget and settings.finetune_epochs is not None else epochs}
    wants_whole = "distill" in settings.given and settings.distill and not settings.teacher  # As its teacher.
    if settings.warmup_epochs or "epochs" in settings.given or estimator_for(settings) != "compare" or wants_whole:
        return {}
    finetune = round((1 - _SEARCH_SHARE) * epochs, 1) if settings.finetune_epochs is None else settings.finetune_epochs
    searched = round(max(finetune, 1) * _SEARCH_SHARE / (1 - _SEARCH_SHARE), 2)
    every = max(1, int(searched * (samples // settings.batch_size) / _COMPARISONS))
    return {"epochs": searched, "warmup_epochs": 0.0, "finetune_epochs": finetune, "arch_every": every}
