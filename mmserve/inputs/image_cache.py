"""Caches preprocessed images, since a chat resends all of its images with every turn."""

import hashlib
from pathlib import Path

from mmserve.bounded_cache import BoundedCache
from mmserve.vision.preprocess import PreparedImage

_PIECE_LENGTH = 2**20
_MAX_BYTES = 128 * 2**20
_MAX_IMAGES = 256  # Keeping thousands of small images would only make memory creep up.


class ImageCache(BoundedCache[PreparedImage]):
    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        super().__init__(max_bytes, _MAX_IMAGES, lambda image: image.num_bytes)


def digest_of(source: str | bytes | Path) -> bytes:
    if isinstance(source, Path):
        with source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    digest = hashlib.sha256()
    for start in range(0, len(source), _PIECE_LENGTH):  # One long encode would hold the GIL.
        digest.update(source[start : start + _PIECE_LENGTH].encode(errors="surrogatepass"))
    return digest.digest()
