"""The trainer: one loop for fixed, stochastic-depth and searched models."""
