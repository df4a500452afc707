"""Caches preprocessed images, since a chat resends all of its images with every turn."""

import hashlib
import threading
from collections.abc import Hashable

from cachetools import LRUCache

from mmserve.vision.preprocess import PreparedImage

_PIECE_LENGTH = 2**20
_MAX_BYTES = 128 * 2**20
_MAX_IMAGES = 256  # Keeping thousands of small images would only make memory creep up.


class ImageCache:
    """A thread-safe LRU cache, bounded in both bytes and images."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._images = LRUCache[Hashable, PreparedImage](max_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> PreparedImage | None:
        with self._lock:
            return self._images.get(key)

    def put(self, key: Hashable, image: PreparedImage) -> None:
        with self._lock:
            if _size(image) <= self._images.maxsize:
                self._images[key] = image
            if len(self._images) > _MAX_IMAGES:
                self._images.popitem()

    def clear(self) -> None:
        with self._lock:
            self._images.clear()


def digest_of(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    digest = hashlib.sha256()
    for start in range(0, len(source), _PIECE_LENGTH):  # One long encode would hold the GIL.
        digest.update(source[start : start + _PIECE_LENGTH].encode(errors="surrogatepass"))
    return digest.digest()


def _size(image: PreparedImage) -> int:
    return sum(span.pixels.nbytes for span in image.spans)
