"""The Triton back end with FlashInfer's attention, which is not batch-invariant."""
