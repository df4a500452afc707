"""A picture as it is sent: at its size, and unlike any that a server has seen."""

import base64
import io
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from mmserve.config import ConfigError
from mmserve.request import RequestError
from mmserve.vision.decode import decode_image

# A changed pixel would be lost to JPEG or to the server's resizing. A faint wash of random colours
# over the whole picture outlives both, and hides nothing.
_WASH_CELLS = 8
_WASH_STRENGTH = 0.04


@dataclass(frozen=True)
class Picture:
    source: Path | bytes | str  # a file, its content, or a URL
    place: str  # for errors
    long_side: int | None = None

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

    def _decode(self) -> Image.Image:
        try:
            source = self.source.read_bytes() if isinstance(self.source, Path) else self.source
            return decode_image(source, self.place)
        except OSError as error:
            raise ConfigError(f"{self.place}: cannot read {error.filename}") from error
        except RequestError as error:
            raise ConfigError(str(error)) from error


def _washed(image: Image.Image, wash: random.Random) -> Image.Image:
    room = 4 * _WASH_CELLS
    if max(image.size) < room:
        image = image.resize((image.width * room, image.height * room))
    cells = Image.frombytes("RGB", (_WASH_CELLS, _WASH_CELLS), wash.randbytes(3 * _WASH_CELLS**2))
    return Image.blend(image, cells.resize(image.size, Image.Resampling.BILINEAR), _WASH_STRENGTH)
