"""A client's image, as bytes or a data URL, to upright RGB pixels."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from mmserve.config import MIB, EngineOptions
from mmserve.request_errors import RequestError
from mmserve.vision.image_file import (
    FORMATS,
    Check,
    image_errors,
    open_file,
    png_metadata_bytes,
    read_file,
)

__all__ = ["FORMATS", "DecodedImage", "EncodedImage", "decode_image"]

# A very thin image has few pixels, but Pillow's row table and the resizer's weights still grow.
MAX_SIDE = 2**20
STRIP_PIXELS = 2**20

_EXIF_CORRECTIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The EXIF orientations that swap rows and columns, and those that store the top last.
_SIDEWAYS, _TOP_LAST = (5, 6, 7, 8), (3, 4, 7, 8)
# Pillow takes 4 bytes for a pixel. These decoders keep whole frames of their own beside that.
_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 16, "HEIF": 12}


def decode_image(
    source: Image.Image | bytes | str, part: str, max_pixels: int = EngineOptions.max_image_pixels
) -> Image.Image:
    """`part` names the content part in errors. An animation gives its first frame."""
    with image_errors(part, max_pixels):
        return EncodedImage(source, max_pixels).decode().whole()


class EncodedImage:
    """An image whose header is read and checked. It holds no pixels."""

    def __init__(
        self,
        source: Image.Image | bytes | str,
        max_pixels: int,
        frame: int = 0,
        check: Check = lambda: None,
    ) -> None:
        self._source = source if isinstance(source, Image.Image) else read_file(source, check)
        self._frame, self._check = frame, check
        data = self._source if isinstance(self._source, bytes) else b""
        # Pillow keeps text both as bytes and as a string, which takes up to 4 bytes a character.
        metadata_memory = 5 * png_metadata_bytes(data, check)
        image = self._open()
        self.size = width, height = image.size
        if not 0 < width * height <= max_pixels:
            size = f"{width}x{height}"
            raise RequestError(f"the image is {size}, but must have 1 to {max_pixels:,} pixels")
        if max(width, height) > MAX_SIDE:
            raise RequestError(f"the image is {width}x{height}, but a side may have {MAX_SIDE:,}")
        self.format = image.format
        self.memory = metadata_memory + _decoder_memory(image)  # at the peak of `decode`

    def _open(self) -> Image.Image:
        if isinstance(self._source, Image.Image):
            return self._source
        image = open_file(self._source, self._check)
        if self._frame:
            image.seek(self._frame)
        return image

    def decode(self) -> "DecodedImage":
        image = self._open()
        if isinstance(self._source, bytes) and isinstance(image, ImageFile.ImageFile):
            # Cancellation is checked at each read, and the usual 64 KiB may hold 80 megapixels.
            strips = image.width * image.height // STRIP_PIXELS + 1
            image.decodermaxblock = min(max(len(self._source) // strips, 256), MIB)
        image.load()
        return DecodedImage(image, self._check)


def _decoder_memory(image: Image.Image) -> int:
    pixels = image.width * image.height
    if image.info.get("progressive") and image.format in ("JPEG", "MPO"):
        # libjpeg keeps each component's coefficients, in 2 bytes.
        samples = [across * down for _, across, down, _ in getattr(image, "layer", ())] or [1]
        return 4 * pixels + 2 * pixels * sum(samples) // max(*samples, 1)
    if isinstance(image, TiffImageFile):
        return 4 * pixels + _tiff_buffer_bytes(image)
    return pixels * _BYTES_PER_PIXEL.get(image.format or "", 4)


def _tiff_buffer_bytes(image: TiffImageFile) -> int:
    """libtiff unpacks a whole strip or tile at once, and Pillow turns a TIFF by copying it."""
    tags, names = image.tag_v2, ExifTags.Base
    width, height = tags[names.ImageWidth], tags[names.ImageLength]
    rows = tags.get(names.TileLength) or min(tags.get(names.RowsPerStrip, height), height)
    bits = max(np.max(tags.get(names.BitsPerSample, 1)) * tags.get(names.SamplesPerPixel, 1), 32)
    unpacked = int(rows) * int(tags.get(names.TileWidth, width)) * int(bits) // 8
    return max(unpacked, 4 * image.width * image.height * (tags.get(names.Orientation, 1) != 1))


class DecodedImage:
    """Pixels as the file has them. They are made upright and RGB in strips, to spare a copy."""

    def __init__(self, image: Image.Image, check: Check = lambda: None) -> None:
        self._image, self.check = image, check
        self._orientation = _orientation(image)
        self.size = image.size[::-1] if self._orientation in _SIDEWAYS else image.size
        self._white = self._find_white() if image.mode.startswith("I") or image.mode == "F" else 0

    def strips(self, num_rows: int) -> Iterator[tuple[int, Image.Image]]:
        """Each strip, from the top down, with the row that it starts at."""
        for top, strip in self._upright_strips(num_rows):
            yield top, _to_rgb(_to_8_bits(strip, self._white) if self._white else strip)

    def whole(self) -> Image.Image:
        image = self._image
        if image.mode == "RGB" and not image.has_transparency_data and self._orientation == 1:
            return image
        whole = Image.new("RGB", self.size)
        for top, strip in self.strips(STRIP_PIXELS // self.size[0] + 1):
            whole.paste(strip, (0, top))
        return whole

    def close(self) -> None:
        """Drops the pixels without Pillow's `close`, since a caller's image must stay usable."""
        del self._image

    def _upright_strips(self, num_rows: int) -> Iterator[tuple[int, Image.Image]]:
        width, height = self.size
        for top in range(0, height, num_rows):
            self.check()
            start, end = top, min(top + num_rows, height)
            if self._orientation in _TOP_LAST:
                start, end = height - end, height - start
            is_sideways = self._orientation in _SIDEWAYS
            strip = self._image.crop(
                (start, 0, end, width) if is_sideways else (0, start, width, end)
            )
            if self._orientation in _EXIF_CORRECTIONS:
                strip = strip.transpose(_EXIF_CORRECTIONS[self._orientation])
            yield top, strip

    def _find_white(self) -> float:
        if self._image.mode.startswith("I;16"):
            return 65535.0
        # 32-bit modes state no range: take the smallest usual one that fits.
        strips = self._upright_strips(STRIP_PIXELS // self.size[0] + 1)
        peak = max(float(_finite_values(strip).max()) for _, strip in strips)
        usual = (1.0, 255.0, 65535.0) if self._image.mode == "F" else (255.0, 65535.0)
        return next((limit for limit in usual if peak <= limit), peak)


def _orientation(image: Image.Image) -> int:
    """ImageOps.exif_transpose would rewrite every tag, and could fail on an unrelated one."""
    try:
        orientation = image.getexif()[ExifTags.Base.Orientation]
        return int(orientation) if orientation in _EXIF_CORRECTIONS else 1
    except Exception:  # absent or broken metadata does not spoil the pixels
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _finite_values(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, dtype=np.float32), copy=True, posinf=0, neginf=0)


def _to_8_bits(image: Image.Image, white: float) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion would clip to white."""
    values = _finite_values(image)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
