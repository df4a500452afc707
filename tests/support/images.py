"""Images for tests, and the content parts that carry them."""

import base64
import functools
import io
import struct
import zlib
from pathlib import Path

from PIL import Image

PHOTOS = Path(__file__).parents[2] / "datasets" / "photos"


def photo(name, size=None):
    """`name` is a file of datasets/photos without its suffix; `size` is (width, height)."""
    image = _decoded(name)
    return image.resize(size or image.size)  # a copy, even at the same size


@functools.cache
def _decoded(name):
    with Image.open(next(PHOTOS.glob(f"{name}.*"))) as image:
        return image.convert("RGB")


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png_that_claims(width, height):
    """A small file with another size in its header."""
    png = encoded(Image.new("RGB", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:41] + b"damaged"


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def user_turn(*items):
    """A message of text parts for the strings, image parts for the images, and dicts as given."""

    def as_part(item):
        kind = "text" if isinstance(item, str) else "image"
        return item if isinstance(item, dict) else {"type": kind, kind: item}

    return {"role": "user", "content": [as_part(item) for item in items]}


def summary(prompt):
    """All that the engine takes from a prompt, in a form that == compares."""
    spans = [(span.offset, span.num_tokens, span.grid, span.digest) for span in prompt.images]
    return prompt.token_ids, spans, None if prompt.positions is None else prompt.positions.tolist()
