"""Weights on their way from a trainer to a server. Both use this, so it imports neither, nor torch."""
