"""The ways to learn merits from a closure's losses. A new one is a file here, and a line below."""

from zoo.errors import InputError
from zoo.searching.estimators import compare, evolution, full, gumbel, random_search, reinforce, two_path
from zoo.searching.estimators.base import Estimator
from zoo.util.checks import short_repr, suggest

ESTIMATORS: dict[str, type[Estimator]] = {
    "compare": compare.Compare,
    "full": full.Full,
    "two-path": two_path.TwoPath,
    "reinforce": reinforce.Reinforce,
    "gumbel": gumbel.Gumbel,
    "evolution": evolution.Evolution,
    "random": random_search.RandomSearch,
}


def estimator_named(name: str) -> type[Estimator]:
    if not isinstance(name, str) or name not in ESTIMATORS:
        known = ", ".join(ESTIMATORS)
        raise InputError(
            f"the estimator must be one of {known}; not {short_repr(name)}{suggest(str(name), ESTIMATORS)}"
        )
    return ESTIMATORS[name]
