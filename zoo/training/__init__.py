"""One loop for fixed, stochastic-depth and searched models. It knows no search algorithm."""
