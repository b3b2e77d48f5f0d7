"""The search strategies, by their name in `--estimator`."""

from zoo.nas.architect import LearnedChoices
from zoo.nas.evolution import Evolutionary
from zoo.nas.gate_gradient import GateGradient
from zoo.nas.reinforce import Reinforce
from zoo.nas.strategy import Strategy

DEFAULT = "full"
STRATEGIES: dict[str, Strategy] = {
    "full": LearnedChoices(GateGradient, sharpen=100.0),
    "two-path": LearnedChoices(GateGradient, sharpen=100.0),
    "reinforce": LearnedChoices(Reinforce),
    "evolution": Evolutionary(),
}
