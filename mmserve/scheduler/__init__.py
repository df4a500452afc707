"""Decides which sequences run in each step, and in which KV pages. It never imports torch."""
