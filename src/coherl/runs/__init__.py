"""A run's folder on disk: its settings, metrics and checkpoints."""
