"""Architecture search for any routed model: the `Searcher`, its budget controller and its estimators."""

from zoo.searching.estimators import ESTIMATORS, Estimator, estimator_named
from zoo.searching.front import Front
from zoo.searching.searcher import Searcher

__all__ = ["ESTIMATORS", "Estimator", "Front", "Searcher", "estimator_named"]
