"""Decoder-only transformers: their shapes, one rank's part of them, and their Hugging Face folders."""
