"""Keeps prepared images, since a chat sends all of its pictures again with every turn."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable

from mmserve.vision.preprocess import PreparedImage

_PIECE_LENGTH = 2**20
_MAX_BYTES = 128 * 2**20
_MAX_IMAGES = 256  # thousands of small ones would only make the server's memory creep up


class ImageCache:
    """Drops the longest unused. Threads may share one."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._images: OrderedDict[Hashable, PreparedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> PreparedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: Hashable, image: PreparedImage) -> None:
        with self._lock:
            if key not in self._images and _size(image) <= self._max_bytes:
                self._images[key] = image
                self._num_bytes += _size(image)
            while self._num_bytes > self._max_bytes or len(self._images) > _MAX_IMAGES:
                self._num_bytes -= _size(self._images.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._images.clear()
            self._num_bytes = 0


def digest_of(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    digest = hashlib.sha256()
    for start in range(0, len(source), _PIECE_LENGTH):  # a whole copy would hold the GIL
        digest.update(source[start : start + _PIECE_LENGTH].encode(errors="surrogatepass"))
    return digest.digest()


def _size(image: PreparedImage) -> int:
    return sum(span.pixels.nbytes for span in image.spans)
