"""The ranks of tensor parallelism, and what passes between them."""
