"""Fetches the media that a request names by URL."""
