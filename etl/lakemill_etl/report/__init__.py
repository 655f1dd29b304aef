"""Showing data to people: the HTML data report, and the rows that `data preview` and `data dump` print."""
