"""Qwen-style image parts for the Python API, whose caller may name any file or URL.

The HTTP server must not use this: it would let a client read the server's files and network.
"""

import http.client
import os
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmserve.request import RequestError

MAX_BYTES = 256 * 2**20
TIMEOUT_SECONDS = 30.0
_MAX_LOCATION_LENGTH = 500


def resolve_images(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A copy of `messages` in which each path or URL of an image is replaced by its bytes.

    Images are only loaded. qwen_vl_utils.fetch_image would also resize them, by rules that differ
    from transformers', so the size options stay in the part for PromptBuilder to apply once.
    A malformed message passes through, for PromptBuilder to refuse.
    """
    if not isinstance(messages, list | tuple):
        raise RequestError("messages must be a list", "messages")
    return [_resolve_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


@contextmanager
def name_image_files(messages: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """Start an error about an image of `messages` with its path or URL, if it has one."""
    try:
        yield
    except RequestError as error:
        if location := _location_of(messages, error.param or ""):
            raise RequestError(f"{location}: {error}", error.param, error.code) from error
        raise


def _location_of(messages: Sequence[Mapping[str, Any]], param: str) -> str | None:
    if not (found := re.match(r"messages\[(\d+)\]\.content\[(\d+)\]", param)):
        return None
    part = messages[int(found[1])]["content"][int(found[2])]
    source = part.get("image", part.get("image_url")) if isinstance(part, Mapping) else None
    if isinstance(source, Mapping):
        source = source.get("url")
    source = getattr(source, "filename", source)  # a PIL image knows the file that it came from
    if not isinstance(source, str | os.PathLike):
        return None
    location = os.fspath(source)
    # Bare base64 is taken for a path, and would fill the message.
    return None if location[:5].lower() == "data:" else location[:_MAX_LOCATION_LENGTH]


def _resolve_message(message: Any, name: str) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple):
        return message
    parts = [_resolve_part(part, f"{name}.content[{i}]") for i, part in enumerate(content)]
    return {**message, "content": parts}


def _resolve_part(part: Any, name: str) -> Any:
    if not isinstance(part, Mapping) or part.get("type") == "text":
        return part
    from qwen_vl_utils import extract_vision_info

    # Qwen's messages may leave out a part's type.
    if not extract_vision_info([{"content": [part]}]):
        return {"type": "text", **part}
    if "video" in part or part.get("type") == "video":
        raise RequestError(f"{name} is a video: only images are supported", name)
    options = dict(part)
    source = options.pop("image" if "image" in part else "image_url", None)
    if isinstance(source, Mapping):
        options["detail"] = source.get("detail", part.get("detail"))
        source = source.get("url")
    if isinstance(source, str | os.PathLike):
        try:
            source = _load(os.fspath(source))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestError(f"{name}: cannot load the image: {error}", name) from error
    return options | {"type": "image", "image": source}


def _load(location: str) -> bytes | str:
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
    with Path(location).expanduser().open("rb") as file:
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
