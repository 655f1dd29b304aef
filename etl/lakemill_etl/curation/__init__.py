"""From `raw` to `curated` and `dropped`. Rows are regrouped by doc_id, and each bucket is settled alone."""
