"""Fills in the settings that depend on the model and the data, and lays the run out in phases."""

from zoo.nas.strategies import DEFAULT, STRATEGIES
from zoo.settings import Settings, fill
from zoo.training.phase import Phase, steps_in

_SGD_FAMILY = ("sgd", "momentum", "nesterov", "lars", "larc", "nlars", "nlarc")


def resolve(settings: Settings, per_epoch: int, searches: bool, trained: bool) -> Settings:
    """`trained` says that the model starts from trained weights, which a full rate would wipe out."""
    sgd = settings.optimizer.lower().rpartition("_")[2].startswith(_SGD_FAMILY)
    lr = (0.1 if sgd else 5e-3) / (10 if trained else 1)
    settings = fill(settings, lr=lr, weight_decay=5e-4 if sgd else 0.05)
    if not searches:
        return settings
    settings = fill(settings, estimator=DEFAULT, finetune_epochs=8.0, search_lr=settings.lr, finetune_lr=settings.lr)
    return STRATEGIES[settings.estimator].with_defaults(settings, per_epoch)


def make_phases(settings: Settings, per_epoch: int, searches: bool) -> list[Phase]:
    if not searches:
        return [Phase("train", steps_in(settings.epochs, per_epoch), settings.lr)]
    last = Phase("finetune", steps_in(settings.finetune_epochs, per_epoch), settings.finetune_lr)
    return [*STRATEGIES[settings.estimator].phases(settings, per_epoch), last]
