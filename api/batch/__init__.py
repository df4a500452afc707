"""`mmserve run-batch`: answers a file of requests, or a folder of media, and can resume."""
