"""Runs each scheduled step on the device: drafting, the forward pass and sampling."""
