"""Reading checkpoints, and the one decoder that all families share."""
