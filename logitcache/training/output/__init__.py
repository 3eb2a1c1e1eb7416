"""A run's folder: its lock, log, checkpoints and identity."""
