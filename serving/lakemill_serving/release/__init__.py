"""Deciding whether a model ships, and what ships with it: the gate, the model card and the MLflow package."""
