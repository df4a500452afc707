"""Where a benchmark's pictures, videos and PDFs come from."""

import base64
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmserve.config import ConfigError
from mmserve.request_errors import RequestError
from mmserve.vision.image_file import read_file

Source = Path | bytes | str  # a file, its content, or a URL


def parse_source(text: str) -> Source:
    if text.startswith(("data:", "http:", "https:")):
        return text
    return Path(url2pathname(urlsplit(text).path) if text.startswith("file:") else text)


def is_remote(source: Source) -> bool:
    return isinstance(source, str) and source.startswith(("http:", "https:"))


def read_source(source: Source, place: str) -> bytes:
    """Returns the content, to be tinted. `place` is for errors."""
    if is_remote(source):
        raise ConfigError(
            f"{place}: a picture at a URL cannot be made distinct; "
            "give its path, or pass --reuse-images"
        )
    try:
        return source.read_bytes() if isinstance(source, Path) else read_file(source, lambda: None)
    except OSError as error:
        raise ConfigError(f"{place}: cannot read {error.filename}") from error
    except RequestError as error:
        raise ConfigError(f"{place}: {error}") from error


def unchanged_url(source: Source, media_type: str, place: str) -> str:
    return source if isinstance(source, str) else data_url(read_source(source, place), media_type)


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
