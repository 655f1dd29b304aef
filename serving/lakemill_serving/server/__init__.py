"""The OpenAI-compatible server behind `lakemill serve`."""
