"""Measuring and hashing batches of text in compiled loops. Importing any module here imports numba."""
