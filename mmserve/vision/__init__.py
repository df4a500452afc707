"""From image files to embeddings and positions."""
