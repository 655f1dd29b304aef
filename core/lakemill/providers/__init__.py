"""What core asks of the `etl`, `training` and `serving` packages, as protocols, and the one place that loads them.

Core imports none of the three. Each has a module `provider` whose class inherits its protocol, so mypy checks both
sides of every call. Nothing else crosses from core into a package but the stages of the graph.
"""
