"""Keeps prepared images, since a chat sends all of its pictures again with every turn."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable

from mmserve.vision.preprocess import PreparedImage

_MAX_BYTES = 128 * 2**20
_MAX_IMAGES = 256  # thousands of small ones would only make the server's memory creep up


class ImageCache:
    """Drops the longest unused. Threads may share one."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._images: OrderedDict[tuple[bytes, str], PreparedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, source: object, settings: object, prepare: Callable[[], PreparedImage]
    ) -> PreparedImage:
        if not isinstance(source, str | bytes):  # a Pillow image may have been drawn on since
            return prepare()
        data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
        key = hashlib.sha256(data).digest(), repr((type(source), settings))
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
                return self._images[key]
        image = prepare()
        with self._lock:
            if key not in self._images and _size(image) <= self._max_bytes:
                self._images[key] = image
                self._num_bytes += _size(image)
            while self._num_bytes > self._max_bytes or len(self._images) > _MAX_IMAGES:
                self._num_bytes -= _size(self._images.popitem(last=False)[1])
        return image

    def clear(self) -> None:
        with self._lock:
            self._images.clear()
            self._num_bytes = 0


def _size(image: PreparedImage) -> int:
    return sum(span.pixels.nbytes for span in image.spans)
