"""The search strategies, by their name in `--estimator`."""

from zoo.nas.architect import LearnedChoices
from zoo.nas.compare import Compare
from zoo.nas.evolution import Evolutionary
from zoo.nas.gate_gradient import GateGradient
from zoo.nas.reinforce import Reinforce
from zoo.nas.strategy import Strategy
from zoo.settings import Estimator, Settings
from zoo.training.phase import steps_in

SHORT_RUN = 10_000  # Steps of the supernet.
STRATEGIES: dict[str, Strategy] = {
    "compare": Compare(),
    "full": LearnedChoices(GateGradient, sharpen=100.0),
    "two-path": LearnedChoices(GateGradient, sharpen=100.0),
    "reinforce": LearnedChoices(Reinforce),
    "evolution": Evolutionary(),
}


def default_estimator(settings: Settings, per_epoch: int) -> Estimator:
    """The gates' gradient for a long run, and where a flag that only it reads is given."""
    tuned = settings.latency_loss not in (None, "budget") or (settings.arch_lr, settings.latency_weight) != (None, None)
    return "full" if tuned or steps_in(settings.epochs, per_epoch) > SHORT_RUN else "compare"
