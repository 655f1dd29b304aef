"""Landing rows in the `raw` and `rejects` tables, each exactly once."""
