"""Executes the scheduler's plans on the device."""
