"""Working out, before any rank starts, what a run will read."""
