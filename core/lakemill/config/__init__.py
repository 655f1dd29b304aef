"""The typed pipeline config. `loading` reads it; the other modules each declare some of its sections."""

from lakemill.config.pipeline import Config

__all__ = ["Config"]
