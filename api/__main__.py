"""`python -m mmserve.api`, or `python -m api` at the root of a checkout that is not installed."""

import sys
from pathlib import Path

from .cli import main

if __name__ == "__main__":
    # mmserve is imported by now. With the checkout's root left on the path, transformers would
    # take its datasets/ folder for Hugging Face's package.
    root = Path(__file__).resolve().parents[1]
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    main()
