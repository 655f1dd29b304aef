"""The stages of the graph that judge and register a model."""
