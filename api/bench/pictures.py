"""A picture as it is sent: at its size, and unlike any that a server has seen."""

import base64
import io
import random
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin

from mmserve.config import ConfigError
from mmserve.request import RequestError
from mmserve.vision.decode import decode_image

# A changed pixel would be lost to JPEG or to the server's resizing. A faint wash of random colours
# over the whole picture outlives both, and hides nothing.
_WASH_CELLS = 8
_WASH_STRENGTH = 0.04
_THUMBNAIL_OR_MASK = 0b101  # of a TIFF frame's NewSubfileType
_BASE64_TIFF_STARTS = ("SUkq", "SUkr", "TU0A")


@dataclass(frozen=True)
class Picture:
    source: Path | bytes | str  # a file, its content, or a URL
    place: str  # for errors
    long_side: int | None = None
    frame: int = 0  # of a TIFF

    def pages(self) -> list["Picture"]:
        """Itself, or each page of a TIFF."""
        data = self._read()
        if isinstance(data, str) or data[:4] not in TiffImagePlugin.PREFIXES:
            return [self]
        try:
            return [
                replace(self, frame=frame.tell())
                for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))
                if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
            ] or [self]
        except Exception as error:  # Pillow raises many types on bad data
            raise ConfigError(f"{self.place}: the image is damaged or cut short") from error

    def url(self, wash: random.Random | None) -> str:
        if isinstance(self.source, str) and self.source.startswith(("http:", "https:")):
            if wash is None:
                return self.source
            raise ConfigError(
                f"{self.place}: a picture at a URL cannot be made distinct; "
                "give its path, or pass --reuse-images"
            )
        image = self._decode()
        if self.long_side:
            scale = self.long_side / max(image.size)
            image = image.resize((round(image.width * scale), round(image.height * scale)))
        if wash is not None:
            image = _washed(image, wash)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=90)
        return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()

    def _read(self) -> bytes | str:
        """A URL stays one, unless it holds a TIFF."""
        try:
            if not isinstance(self.source, str):
                return self.source.read_bytes() if isinstance(self.source, Path) else self.source
            payload = self.source.partition(";base64,")[2]
            is_tiff = payload.startswith(_BASE64_TIFF_STARTS)
            return base64.urlsafe_b64decode(payload + "==") if is_tiff else self.source
        except (OSError, ValueError) as error:
            raise ConfigError(f"{self.place}: cannot read the picture ({error})") from error

    def _decode(self) -> Image.Image:
        source: Image.Image | bytes | str = self._read()
        if self.frame and isinstance(source, bytes):
            source = Image.open(io.BytesIO(source))
            source.seek(self.frame)
        try:
            return decode_image(source, self.place)
        except RequestError as error:
            raise ConfigError(str(error)) from error


def _washed(image: Image.Image, wash: random.Random) -> Image.Image:
    room = 4 * _WASH_CELLS
    if max(image.size) < room:
        image = image.resize((image.width * room, image.height * room))
    cells = Image.frombytes("RGB", (_WASH_CELLS, _WASH_CELLS), wash.randbytes(3 * _WASH_CELLS**2))
    return Image.blend(image, cells.resize(image.size, Image.Resampling.BILINEAR), _WASH_STRENGTH)
