"""Evaluating, releasing, serving and inspecting a model. Only `lakemill_serving.interpret` is public."""
