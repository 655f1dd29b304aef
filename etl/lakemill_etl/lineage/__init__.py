"""The tables' side of lineage: where a document came from, and what became of it."""
