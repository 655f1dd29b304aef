"""Tokenizers, and the token shards that training reads."""
