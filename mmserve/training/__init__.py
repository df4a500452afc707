"""Trains an EAGLE-3 draft head on a model's own answers."""
