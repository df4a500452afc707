"""Brings in the images that a request names by URL."""
