"""Reads and writes the content parts that hold an image, a video or a PDF."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from PIL import Image

from mmserve.inputs.conversation import MediaPart, Source
from mmserve.request_errors import RequestError, excerpt

# How a content part may be written:
# - "openai", for the HTTP API: every part has a type.
# - "qwen", for `LLM`: the type may be left out, and a file may be an os.PathLike.
# - "dataset", for data files: the type may be left out, a file may be {"path": ...} or missing,
#   and null means unset.
Dialect = Literal["openai", "qwen", "dataset"]

MAX_FRAMES = 4096  # of one video, whether they are listed or sampled
JOINED_FRAMES = "data:video/jpeg;base64,"  # vLLM's list of frames, with commas between them

_IMAGE_TYPES = ("image", "image_url")
_VIDEO_TYPES = ("video", "video_url")
SIZE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_VIDEO_OPTIONS = (
    *(*SIZE_OPTIONS, "size", "total_pixels"),
    *("do_sample_frames", "frames_indices", "total_num_frames", "duration"),
    *("fps", "sample_fps", "num_frames", "nframes", "min_frames", "max_frames"),
    *("video_start", "video_end"),  # qwen-vl-utils has these. They are read to be refused.
)
# Every other key inside `video_url` or `file` is an option, so that a misspelt one is refused.
_NOT_OPTIONS = ("url", "path", "file_data", "file_id", "detail", "format", "mime_type", "uuid")
_BASE64_PDF = "JVBERi"  # "%PDF-"


def part_type(part: Mapping[str, Any], dialect: Dialect) -> Any:
    """Returns the part's type, which is also the key that holds its text or its source."""
    kind = part.get("type")
    if dialect == "openai" or kind in ("text", "file"):
        return kind
    if dialect == "dataset":
        for types in _IMAGE_TYPES, _VIDEO_TYPES:
            source_key = next((key for key in types if part.get(key)), None)
            if kind in types or ("type" not in part and source_key):
                return source_key or types[0]
    elif video_key := next((key for key in _VIDEO_TYPES if part.get(key) is not None), None):
        return video_key
    elif kind not in _VIDEO_TYPES:
        from qwen_vl_utils import extract_vision_info  # It imports torch.

        if extract_vision_info([{"content": [{k: part[k] for k in part if k != "video"}]}]):
            return "image_url" if "image_url" in part and "image" not in part else "image"
    return part.get("type", "text")


def parse_media(
    part: Mapping[str, Any], kind: object, param: str, dialect: Dialect
) -> MediaPart | None:
    """Returns None if `kind` is not a type of media."""
    if not isinstance(kind, str) or kind not in (*_IMAGE_TYPES, *_VIDEO_TYPES, "file"):
        return None
    value = part.get(kind)
    inner = value if isinstance(value, Mapping) else {}
    detail = inner.get("detail", part.get("detail"))
    if detail not in (None, "auto", "low", "high", "original"):
        raise invalid(param, f"has the detail {excerpt(detail)}, which is not auto, low or high")

    def options(beside: tuple[str, ...]) -> dict[str, Any]:
        given = {name: part.get(name) for name in beside}
        if kind not in _IMAGE_TYPES:
            given |= {name: v for name, v in inner.items() if name not in _NOT_OPTIONS}
        return {name: value for name, value in given.items() if value is not None}

    def source(value: object, key: str = kind) -> Source:
        return _source(value, dialect, param, key)

    if kind in _IMAGE_TYPES:
        return MediaPart("image", source(value), param, detail, options(SIZE_OPTIONS))
    if kind == "file":
        if is_stored_file(part):
            raise invalid(param, "has a file_id, but no files are stored here: send file.file_data")
        data = source(_with_url_header(inner.get("file_data")), "file.file_data")
        settings = options(("pages", *SIZE_OPTIONS))
        return MediaPart("pdf", data, param, detail, settings)
    settings = options(_VIDEO_OPTIONS)
    if not isinstance(frames := inner.get("url", value), list | tuple):
        return MediaPart("video", source(value), param, detail, settings)
    if not 0 < len(frames) <= MAX_FRAMES:
        raise invalid(param, f"must list 1 to {MAX_FRAMES:,} frames, not {len(frames):,}")
    return MediaPart("video", tuple(map(source, frames)), param, detail, settings)


def _source(value: object, dialect: Dialect, param: str, key: str) -> Source:
    if dialect == "dataset":
        return dataset_source(value) if value else ""
    if isinstance(value, Mapping):
        value = value.get("url")
    if dialect == "qwen" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, Image.Image | bytes | str):
        raise invalid(param, f"needs a data URL in {key}")
    return value


def is_stored_file(part: Mapping[str, Any]) -> bool:
    """Whether it names a file that was uploaded to OpenAI's Files API."""
    file = part.get("file") if part.get("type") == "file" else None
    return isinstance(file, Mapping) and bool(file.get("file_id")) and not file.get("file_data")


def _with_url_header(data: object) -> object:
    if isinstance(data, str) and data.startswith(_BASE64_PDF):  # Some clients send bare base64.
        return f"data:application/pdf;base64,{data}"
    return data


def split_frames(url: str) -> tuple[str, ...]:
    """A data URL for each frame of a URL that starts with JOINED_FRAMES."""
    return tuple(f"data:;base64,{frame}" for frame in url.split(",")[1:])


def dataset_source(file: object) -> str:
    """Returns a path or URL. OpenAI wraps it as {"url": ...}, and Hugging Face as {"path": ...}."""
    source = file.get("url") or file.get("path") if isinstance(file, Mapping) else file
    if not isinstance(source, str):
        raise RequestError("a picture, video or PDF must be given as a path or a URL")
    return source


def to_openai_part(part: MediaPart, url: object) -> dict[str, Any]:
    detail = {"detail": part.detail} if part.detail else {}
    if part.modality == "image":
        return {**part.options, "type": "image_url", "image_url": {"url": url, **detail}}
    if part.modality == "video":
        return {"type": "video_url", "video_url": {"url": url, **part.options, **detail}}
    return {"type": "file", "file": {"file_data": url, **part.options, **detail}}


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"{param} {problem}", param)
