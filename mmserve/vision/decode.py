"""A client's image, as bytes or a data URL, to upright RGB pixels."""

import base64
import binascii
import contextlib
import importlib
import io
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmserve.config import EngineOptions
from mmserve.request import RequestError

# Not all that Pillow reads: its rarer decoders are little tested, and one runs Ghostscript.
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP")

with contextlib.suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS += ("HEIF",)

_EXIF_CORRECTIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


def decode_image(
    source: Image.Image | bytes | str, part: str, max_pixels: int = EngineOptions.max_image_pixels
) -> Image.Image:
    """`part` names the content part in errors. An animation gives its first frame."""
    try:
        if isinstance(source, str):
            source = _read_data_url(source)
        image = source if isinstance(source, Image.Image) else _open(source)
        if not 0 < image.width * image.height <= max_pixels:
            size = f"{image.width}x{image.height}"
            raise RequestError(f"the image is {size}, but must have 1 to {max_pixels:,} pixels")
        image.load()
        return _to_rgb(_upright(image))
    except RequestError as error:
        raise RequestError(f"{part}: {error}", part) from error
    except Image.DecompressionBombError as error:
        limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))  # Pillow has its own
        raise RequestError(f"{part}: the image has over {limit:,} pixels", part) from error
    except Exception as error:  # Pillow's decoders raise many types on bad data
        raise RequestError(f"{part}: the image is damaged or cut short ({error})", part) from error


def _read_data_url(url: str) -> bytes:
    """The declared media type is ignored: clients often get it wrong."""
    header, comma, payload = url.lstrip().partition(",")
    header = header.lower()
    if header.startswith(("http:", "https:", "file:")):
        raise RequestError("image URLs are not fetched: send the image as a base64 data URL")
    if not (header.startswith("data:") and comma):
        raise RequestError("the image must be a data URL, such as data:image/png;base64,...")
    data = unquote_to_bytes(payload)
    if "base64" not in (parameter.strip() for parameter in header[len("data:") :].split(";")):
        return data
    data = data.translate(_URL_SAFE_ALPHABET, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error as error:
        raise RequestError(f"the data URL is not valid base64 ({error})") from error


def _open(data: bytes) -> Image.Image:
    if not data:
        raise RequestError("the image is empty")
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError as error:
        raise RequestError(f"the data is {_describe(data)}; send {', '.join(FORMATS)}") from error


def _describe(data: bytes) -> str:
    start = data[:1024].lstrip().lower()
    is_heif = data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"hev", b"mif", b"msf")
    if is_heif and "HEIF" not in FORMATS:
        return "HEIC, which needs the pillow-heif package on the server"
    if start.startswith(b"%pdf"):
        return "a PDF, not an image"
    if start.startswith((b"<!doctype html", b"<html")):
        return "an HTML page, not an image"
    if b"<svg" in start:
        return "SVG, which is not supported"
    return "damaged, or not in a supported image format"


def _upright(image: Image.Image) -> Image.Image:
    """Not ImageOps.exif_transpose, which rewrites every tag and can fail on an unrelated one."""
    try:
        correction = _EXIF_CORRECTIONS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # absent or broken metadata does not spoil the pixels
        return image
    return image.transpose(correction)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), copy=True, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # 32-bit modes state no range: take the smallest usual one that fits
        peak = float(values.max())
        usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        white = next((limit for limit in usual if peak <= limit), peak)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
