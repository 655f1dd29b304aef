"""Removing documents from every place where a pipeline has put them."""
