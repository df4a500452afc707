"""Encodes a benchmark's images, each tinted so that it misses the server's caches."""

import io
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from PIL import Image

from mmserve.config import ConfigError, EngineOptions
from mmserve.request_errors import RequestError
from mmserve.vision.decode import EncodedImage
from mmserve.vision.image_file import image_errors, is_tiff, tiff_pages

from .sources import Source, data_url, is_remote, read_source

# A changed pixel would be lost to JPEG or to the server's resizing. A faint tint of random colours
# over the whole image survives both, and hides no content.
_TINT_CELLS = 8
TINT_STRENGTH = 0.04


@dataclass(frozen=True)
class Picture:
    source: Source
    place: str  # for errors
    long_side: int | None = None
    frame: int = 0  # of a TIFF

    def pages(self) -> list["Picture"]:
        """Returns one for each page of a TIFF, since they are sent as JPEG. Otherwise itself."""
        if is_remote(self.source):
            return [self]
        with self._opened() as data:
            frames = tiff_pages(data, lambda: None) if is_tiff(data) else [0]
        return [replace(self, frame=frame) for frame in frames]

    def url(self, tint_rng: random.Random | None) -> str:
        if is_remote(self.source) and tint_rng is None:
            return str(self.source)
        with self._opened() as data:
            image = EncodedImage(data, EngineOptions.max_image_pixels, self.frame).decode().whole()
        if self.long_side:
            scale = self.long_side / max(image.size)
            image = image.resize((round(image.width * scale), round(image.height * scale)))
        if tint_rng is not None:
            image = _tinted(image, tint_rng)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=90)
        return data_url(file.getvalue(), "image/jpeg")

    @contextmanager
    def _opened(self) -> Iterator[bytes]:
        """Yields the file's content, and adds `place` to any error in reading or decoding it."""
        data = read_source(self.source, self.place)
        try:
            with image_errors(self.place, EngineOptions.max_image_pixels):
                yield data
        except RequestError as error:
            raise ConfigError(str(error)) from error


def _tinted(image: Image.Image, tint_rng: random.Random) -> Image.Image:
    min_side = 4 * _TINT_CELLS
    if max(image.size) < min_side:
        image = image.resize((image.width * min_side, image.height * min_side))
    return Image.blend(image, random_tint(image.size, tint_rng), TINT_STRENGTH)


def random_tint(size: tuple[int, int], tint_rng: random.Random) -> Image.Image:
    colours = tint_rng.randbytes(3 * _TINT_CELLS**2)
    cells = Image.frombytes("RGB", (_TINT_CELLS, _TINT_CELLS), colours)
    return cells.resize(size, Image.Resampling.BILINEAR)
