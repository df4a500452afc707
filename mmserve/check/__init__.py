"""`mmserve check`: tests and times the kernels and the engine on this machine."""
