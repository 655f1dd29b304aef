"""Checkpoints that any layout can load: safetensors files of boxes, and a JSON manifest that publishes them."""
