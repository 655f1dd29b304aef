"""Pushing the weights to a running server during training."""
