"""Which documents each step of each model read, worked out again from its data plan, and which were erased."""
