"""Parallel training. `lakemill_training.parallel` is public; every other module is internal."""
