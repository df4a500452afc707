"""A client's image file, read as far as its headers."""

import binascii
import importlib
import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote_to_bytes

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from mmserve.config import MIB
from mmserve.request_errors import Cancelled, RequestError

# Pillow's other decoders are left out: they are little tested, and one runs Ghostscript.
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP")

with suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS += ("HEIF",)

MAX_PNG_CHUNK_BYTES = 16 * MIB  # text or a colour profile, once decompressed
MAX_PNG_METADATA_BYTES = 64 * MIB  # all such chunks together
MAX_TIFF_FRAMES = 1024  # pages and thumbnails

# Pillow's own limit of 1 MiB refuses files that Photoshop writes. It has no setting for one file.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_CHUNK_BYTES)

# Called between the pieces of a long job. It raises Cancelled to end the job.
Check = Callable[[], None]

_DATA_URL = re.compile(r"\s*data:([^,]*),", re.IGNORECASE)
_VIDEO_BRANDS = (b"ftypiso", b"ftypmp4", b"ftypqt ", b"ftypM4V")
_URL_HEADER_LENGTH = 2**16
_URL_PIECE_LENGTH = 2**14
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")
# What stands before the compressed data in each kind of PNG chunk that has some.
_PNG_PREAMBLES = {
    b"iCCP": re.compile(rb"[^\0]*\0\0"),
    b"zTXt": re.compile(rb"[^\0]*\0\0"),
    b"iTXt": re.compile(rb"[^\0]*\0[^\0]\0[^\0]*\0[^\0]*\0"),
}


@contextmanager
def image_errors(part: str, max_pixels: int) -> Iterator[None]:
    """Turns whatever goes wrong into a RequestError that names the content part."""
    try:
        yield
    except (Cancelled, MemoryError):  # Neither is the fault of the file.
        raise
    except RequestError as error:
        raise RequestError(f"{part}: {error}", part) from error
    except Image.DecompressionBombError as error:
        limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))  # Pillow has its own
        raise RequestError(f"{part}: the image has over {limit:,} pixels", part) from error
    except Exception as error:  # Pillow's decoders raise many types on bad data
        cause = str(error)[:200]
        raise RequestError(f"{part}: the image is damaged or cut short ({cause})", part) from error


def read_file(source: bytes | str, check: Check) -> bytes:
    if isinstance(source, bytes):
        return source
    file = io.BytesIO()
    for piece in _read_data_url(source):
        check()
        file.write(piece)
    return file.getvalue()


def file_pieces(source: bytes | str) -> Iterator[bytes]:
    """The file's bytes, without a second whole copy of them."""
    if isinstance(source, str):
        return _read_data_url(source)
    return (source[start : start + MIB] for start in range(0, len(source), MIB))


def is_tiff(source: bytes | str) -> bool:
    """Reads only the start of a data URL."""
    start = b""
    for piece in [source] if isinstance(source, bytes) else _read_data_url(source):
        start += piece[:4]
        if len(start) >= 4:
            break
    return start[:4] in TiffImagePlugin.PREFIXES


def _read_data_url(url: str) -> Iterator[bytes]:
    """Decodes in pieces, to release the GIL. The media type is ignored, as it is often wrong."""
    if not (header := _DATA_URL.match(url, 0, _URL_HEADER_LENGTH)):
        if url[:_URL_HEADER_LENGTH].lstrip().lower().startswith(("http:", "https:", "file:")):
            raise RequestError("URLs are not fetched: send the file as a base64 data URL")
        raise RequestError("the file must be a data URL, such as data:image/png;base64,...")
    pieces = _unquote(url, header.end())
    is_base64 = "base64" in (parameter.strip() for parameter in header[1].lower().split(";"))
    return _decode_base64(pieces) if is_base64 else pieces


def _unquote(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + _URL_PIECE_LENGTH
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        try:
            piece = unquote_to_bytes(url[start:end])
        except UnicodeEncodeError:
            raise RequestError("the data URL holds a lone surrogate, which is not text") from None
        yield piece
        start = end


def _decode_base64(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Takes either alphabet, line breaks, and any amount of padding at the end."""
    rest = b""
    try:
        for piece in pieces:
            text = rest + piece.translate(_URL_SAFE_ALPHABET, delete=b" \t\r\n")
            digits = len(text.rstrip(b"="))
            whole = digits - digits % 4
            yield binascii.a2b_base64(text[:whole], strict_mode=True)
            rest = text[whole : digits + 1]  # one "=" stays, so that digits after it are refused
        rest = rest.rstrip(b"=")
        yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
    except binascii.Error as error:
        raise RequestError(f"the data URL is not valid base64 ({error})") from error


class _CheckedFile(io.BytesIO):
    """Pillow reads as it decodes, so each read checks for cancellation."""

    def __init__(self, data: bytes, check: Check) -> None:
        super().__init__(data)
        self._check = check

    def read(self, size: int | None = -1, /) -> bytes:
        self._check()
        return super().read(size)


def open_file(data: bytes, check: Check) -> Image.Image:
    if not data:
        raise RequestError("the image is empty")
    try:
        return Image.open(_CheckedFile(data, check), formats=FORMATS)
    except UnidentifiedImageError as error:
        raise RequestError(f"the data is {_describe(data)}; send {', '.join(FORMATS)}") from error


def _describe(data: bytes) -> str:
    start = data[:1024].lstrip().lower()
    is_heif = data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"hev", b"mif", b"msf")
    if is_heif and "HEIF" not in FORMATS:
        return "HEIC, which needs the pillow-heif package on the server"
    if start.startswith(b"%pdf"):
        return "a PDF, not an image, and belongs in a file part"
    if data.startswith(b"\x1a\x45\xdf\xa3") or data[4:11] in _VIDEO_BRANDS:
        return "a video, not an image, and belongs in a video_url part"
    if start.startswith((b"<!doctype html", b"<html")):
        return "an HTML page, not an image"
    if b"<svg" in start:
        return "SVG, which is not supported"
    return "damaged, or not in a supported image format"


def png_metadata_bytes(data: bytes, check: Check) -> int:
    """What a PNG's compressed text and profiles unpack to. Pillow does not bound the profiles."""
    total, start = 0, 8
    while data.startswith(b"\x89PNG") and start + 8 <= len(data):
        check()
        length, kind = struct.unpack_from(">I4s", data, start)
        start, end = start + 8, start + 8 + length
        if kind == b"IEND":
            break
        if kind in _PNG_PREAMBLES and (preamble := _PNG_PREAMBLES[kind].match(data, start, end)):
            size = _unpacked_size(data[preamble.end() : end], MAX_PNG_CHUNK_BYTES)
            total += size
            if size > MAX_PNG_CHUNK_BYTES or total > MAX_PNG_METADATA_BYTES:
                raise RequestError(
                    f"the PNG's text and colour profile unpack to over {MAX_PNG_CHUNK_BYTES:,} "
                    f"bytes in one chunk, or {MAX_PNG_METADATA_BYTES:,} in all"
                )
        start = end + 4
    return total


def _unpacked_size(packed: bytes, limit: int) -> int:
    """Stops soon after the limit, and at damage, which does not spoil the pixels."""
    stream, size = zlib.decompressobj(), 0
    with suppress(zlib.error):
        for start in range(0, len(packed), 256):
            size += len(stream.decompress(packed[start : start + 256]))
            if size > limit or stream.eof:
                break
    return size


def tiff_pages(data: bytes, check: Check) -> list[int]:
    """The frames that are pages, and not thumbnails or masks."""
    image = open_file(data, check)
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    pages: list[int] = []
    for frame in range(MAX_TIFF_FRAMES + 1):
        try:
            image.seek(frame)
        except EOFError:
            return pages or [0]
        except Exception:  # the tags are read by now, and a thumbnail need not be decodable
            check()
            if _is_page(image):
                raise
        if _is_page(image):
            pages.append(frame)
    raise RequestError(f"the TIFF has over {MAX_TIFF_FRAMES:,} pages and thumbnails")


def _is_page(image: TiffImagePlugin.TiffImageFile) -> bool:
    reduced_or_mask, old_style_reduced = 0b101, 2
    flags = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0)
    if isinstance(flags, int) and flags & reduced_or_mask:
        return False
    return bool(image.tag_v2.get(ExifTags.Base.SubfileType) != old_style_reduced)
