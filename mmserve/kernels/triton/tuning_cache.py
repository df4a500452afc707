"""The tuner's choices on disk: a small JSON file for each GPU model, set of versions and shape."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import triton

from mmserve.kernels.triton.choices import KernelShape, TileTable
from mmserve.kernels.triton.tiles import Tile

logger = logging.getLogger("mmserve")

FORMAT_VERSION = 1


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("MMSERVE_CACHE_DIR") or caches / "mmserve", "tuning")


class TuningCache:
    def __init__(self, folder: Path, card: str, dtype: torch.dtype) -> None:
        sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
        self._folder = folder
        self._setup = {
            "format_version": FORMAT_VERSION,
            "card": card,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "triton": triton.__version__,
            "kernels": hashlib.sha256(sources).hexdigest(),
            "dtype": str(dtype),
        }

    def read(self, shape: KernelShape, sizes: Sequence[int], tiles: Sequence[Tile]) -> TileTable:
        """The stored choices, or none unless every size has a choice from among `tiles`."""
        file = self._file(shape)
        try:
            entries = json.loads(file.read_bytes())["choices"]
            stored = {entry["size"]: Tile(**entry["tile"]) for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError, LookupError, TypeError) as error:
            logger.warning("cannot read %s, so its shape is tuned again: %r", file, error)
            return []
        if not all(stored.get(size) in tiles for size in sizes):
            return []
        return [(size, stored[size]) for size in sizes]

    def write(self, shape: KernelShape, table: TileTable) -> None:
        choices = [{"size": size, "tile": asdict(tile)} for size, tile in table]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Renamed into place, since other ranks and servers may be reading it.
            with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as temporary:
                json.dump(self._key(shape) | {"choices": choices}, temporary)
            os.replace(temporary.name, self._file(shape))
        except OSError as error:
            logger.warning("cannot keep the tuning (set MMSERVE_CACHE_DIR): %s", error)

    def _key(self, shape: KernelShape) -> dict[str, Any]:
        sizes = shape._asdict()
        if scheme := sizes.get("scheme"):
            sizes["scheme"] = str(scheme)  # JSON cannot hold its dtype
        return self._setup | {"kernel": type(shape).__name__, "shape": sizes}

    def _file(self, shape: KernelShape) -> Path:
        digest = hashlib.sha256(json.dumps(self._key(shape)).encode()).hexdigest()
        return self._folder / f"{digest[:32]}.json"
