"""Ingestion, curation and tokenizing. Every module here is internal."""
