"""Starts from trained weights: fits a head to their features, and chooses how much to keep, and at what size."""
