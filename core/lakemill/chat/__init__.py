"""Conversations: how they are stored, and how a model's chat template turns them into tokens."""
