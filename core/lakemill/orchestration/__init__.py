"""Renderings of the stage graph for orchestrators."""
