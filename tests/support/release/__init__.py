"""Comparing the present code with the releases, through nothing but commands and public names."""
