"""The step loop, its process, and the two ways in: `Frontend` and `LLM`."""
