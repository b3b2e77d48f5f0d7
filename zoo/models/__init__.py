"""The networks. They know gates, and nothing of ranks, data or training."""
