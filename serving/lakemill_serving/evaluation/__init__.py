"""Measuring a model: the text that it is scored on, and its scores."""
