"""Fixtures and references that the tests share."""
