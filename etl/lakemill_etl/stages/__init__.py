"""The stages of the graph that prepare data."""
