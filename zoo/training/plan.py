"""Fills in the settings that depend on the model and the data, and lays the run out in phases."""

import math
from dataclasses import dataclass, replace

from zoo.errors import InputError
from zoo.settings import Settings

_SGD_FAMILY = ("sgd", "momentum", "nesterov", "lars", "larc", "nlars", "nlarc")


@dataclass(frozen=True)
class Phase:
    """A fixed model has the phase "train". A search has "warmup", "search" or "evolve", and "finetune"."""

    name: str
    steps: int
    lr: float

    @property
    def is_last(self) -> bool:
        """The last phase trains the model that is kept: it validates, and may average the weights."""
        return self.name in ("train", "finetune")


def _steps(epochs: float, per_epoch: int) -> int:
    return math.ceil(round(epochs * per_epoch, 6))


def _fill(settings: Settings, **defaults: object) -> Settings:
    missing = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **missing)  # type: ignore[arg-type]


def resolve(settings: Settings, per_epoch: int, searches: bool, trained: bool) -> Settings:
    """`trained` says that the model starts from trained weights, which a full rate would wipe out."""
    sgd = settings.optimizer.lower().rpartition("_")[2].startswith(_SGD_FAMILY)
    lr = (0.1 if sgd else 5e-3) / (10 if trained else 1)
    settings = _fill(settings, lr=lr, weight_decay=5e-4 if sgd else 0.05)
    if not searches:
        return settings
    settings = _fill(settings, estimator="full", finetune_epochs=8.0, search_lr=settings.lr, finetune_lr=settings.lr)
    if settings.estimator == "evolution":
        return settings
    steers = settings.estimator != "reinforce" and settings.latency_loss in (None, "budget")
    settings = _fill(settings, warmup_epochs=settings.epochs / 4, sharpen=100.0 if steers else 1.0)
    if settings.warmup_epochs > settings.epochs:
        raise InputError(f"--warmup-epochs {settings.warmup_epochs:g} is more than --epochs {settings.epochs:g}")
    # A logit moves by about its rate in each update, so noise alone moves it by about 1 in the whole search.
    updates = max(1, make_phases(settings, per_epoch, searches)[1].steps // settings.arch_every)
    return _fill(settings, arch_lr=float(f"{min(0.3, updates**-0.5):.2g}"))


def make_phases(settings: Settings, per_epoch: int, searches: bool) -> list[Phase]:
    steps = _steps(settings.epochs, per_epoch)
    if not searches:
        return [Phase("train", steps, settings.lr)]
    last = Phase("finetune", _steps(settings.finetune_epochs, per_epoch), settings.finetune_lr)
    if settings.estimator == "evolution":
        return [Phase("warmup", steps, settings.lr), Phase("evolve", settings.generations, 0.0), last]
    warmup = _steps(settings.warmup_epochs, per_epoch)
    return [Phase("warmup", warmup, settings.lr), Phase("search", steps - warmup, settings.search_lr), last]
