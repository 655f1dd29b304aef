"""The data report: one self-contained HTML page about a run's documents."""

from lakemill_etl.report.page import render, write_latest

__all__ = ["render", "write_latest"]
