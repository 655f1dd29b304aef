"""The tables' part in `verify` and `repair`: what can be wrong with them, and how each fault is mended."""
