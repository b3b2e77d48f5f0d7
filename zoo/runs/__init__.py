"""The only owner of a run's folder: its lock, config, checkpoints, metrics, summary and front."""
