"""Evaluation, the registry and interpretability. `lakemill_serving.interpret` is public; the rest is internal."""
