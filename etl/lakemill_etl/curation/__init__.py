"""Sorting the rows of `raw` into `curated` and `dropped`. They are grouped by doc_id into independent buckets."""
