"""The Triton back end with FlashInfer's attention. A row's bits then follow its batch."""
