"""Puts a run together from its data, model, strategy and loop, and starts its ranks."""
