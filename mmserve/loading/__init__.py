"""Finding a checkpoint, and reading its settings and tensors."""
