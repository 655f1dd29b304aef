"""Fixtures and services shared by the tests."""
