"""Loads media from any path or URL, for the trusted callers: `LLM` and `mmserve draft train`.

The HTTP server must not use this: it would let a client read the server's files and network.
"""

import http.client
import os
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmserve.inputs.conversation import Conversation, MediaPart
from mmserve.request_errors import RequestError

MAX_BYTES = 256 * 2**20
TIMEOUT_SECONDS = 30.0
_MAX_LOCATION_LENGTH = 500


def load_media(conversation: Conversation) -> Conversation:
    """Returns a copy in which each path or URL is replaced by the file's bytes.

    A video on disk is not copied: its source becomes a Path.

    qwen_vl_utils.fetch_image is not used, because it also resizes, by rules that differ from
    transformers'. The size options stay in the part, so that PromptBuilder resizes only once.
    """
    return conversation.with_sources(_loaded_source)


@contextmanager
def name_files_in_errors(conversation: Conversation) -> Iterator[None]:
    """Prefixes an error about a media part with that part's path or URL, if it has one."""
    try:
        yield
    except RequestError as error:
        for part in conversation.media:
            if part.param == error.param and (location := _location(part)):
                raise RequestError(f"{location}: {error}", error.param, error.code) from error
        raise


def _location(part: MediaPart) -> str | None:
    source = getattr(part.source, "filename", part.source)  # A PIL image knows its file.
    if not isinstance(source, str | os.PathLike):
        return None
    location = os.fspath(source)
    # It is truncated because bare base64 is taken for a path, and would fill the message.
    return None if location[:5].lower() == "data:" else location[:_MAX_LOCATION_LENGTH]


def _loaded_source(part: MediaPart) -> object:
    if not isinstance(part.source, str):
        return part.source
    try:
        return _load(part.source, in_place=part.modality == "video")
    except (OSError, ValueError, http.client.HTTPException) as error:
        message = f"{part.param}: cannot load the {part.noun}: {error}"
        raise RequestError(message, part.param) from error


def _load(location: str, in_place: bool) -> bytes | str | Path:
    scheme = location[:8].lower()
    if scheme.startswith("data:"):
        return location
    if scheme.startswith(("http://", "https://")):
        return _download(location)
    if scheme.startswith("file://"):
        # Qwen's examples put a bare path after the scheme; Path.as_uri() escapes it.
        location = location[len("file://") :]
        if not os.path.exists(location):
            location = urllib.request.url2pathname(location)
    path = Path(location).expanduser()
    with path.open("rb") as file:
        if in_place and path.is_file():  # A pipe can be read only once.
            return path.resolve()
        data = file.read(MAX_BYTES + 1)
    _check_size(len(data))
    return data


def _download(url: str) -> bytes:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    data = bytearray()
    # Many image hosts refuse urllib's own user agent.
    request = urllib.request.Request(url, headers={"User-Agent": "mmserve"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        while chunk := response.read1(2**16):
            data += chunk
            _check_size(len(data))
            if time.monotonic() > deadline:
                raise TimeoutError(f"the download took over {TIMEOUT_SECONDS:g} seconds")
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it has over {MAX_BYTES:,} bytes")
