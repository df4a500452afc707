"""`mmserve bench`: a load generator for any OpenAI-compatible server. It imports no torch."""
