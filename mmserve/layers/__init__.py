"""The building blocks of decoders and draft heads."""
