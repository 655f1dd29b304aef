"""Hugging Face model folders, in and out, without `transformers`."""
