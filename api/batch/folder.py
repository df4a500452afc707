"""Makes a row of each file in a folder, all with the same prompt."""

import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .rows import CHAT_URL, BadRow, RequestRow, Row, encode_body, row_id

_IMAGES = ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .png .tif .tiff .webp"
_VIDEOS = ".m4v .mkv .mov .mp4 .webm"
_PART_TYPES = {
    **dict.fromkeys(_IMAGES.split(), "image_url"),
    **dict.fromkeys(_VIDEOS.split(), "video_url"),
    ".pdf": "file",
}


class FolderReader:
    def __init__(self, folder: Path, prompt: str, extra_body: dict[str, Any], output: Path) -> None:
        self._folder, self._output = folder.resolve(), output
        self._prompt, self._extra_body = prompt, extra_body

    def rows(self) -> Iterator[Row]:
        """Goes depth first, by name. Hidden files and folders and the output are left out."""
        return self._walk(self._folder, os.listdir(self._folder), self._output.stat())

    def _walk(self, folder: Path, names: list[str], output: os.stat_result) -> Iterator[Row]:
        for name in sorted(names, key=os.fsencode):
            if name.startswith("."):
                continue
            path = folder / name
            try:
                status = path.stat()
                is_folder = stat.S_ISDIR(status.st_mode) and not path.is_symlink()
                inner_names = os.listdir(path) if is_folder else []
            except OSError as error:
                yield self._bad_file(path, "unreadable_file", f"cannot read it: {error.strerror}")
                continue
            if is_folder:
                yield from self._walk(path, inner_names, output)
            elif not os.path.samestat(status, output):
                yield self._row(path, status)

    def _row(self, path: Path, status: os.stat_result) -> Row:
        if stat.S_ISDIR(status.st_mode):  # It might lead back to a parent.
            return self._bad_file(path, "unsupported_file", "a link to a folder is not followed")
        part_type = _PART_TYPES.get(path.suffix.lower())
        if not (part_type and stat.S_ISREG(status.st_mode)):
            problem = f"it is not an image, a video or a PDF ({' '.join(_PART_TYPES)})"
            return self._bad_file(path, "unsupported_file", problem)
        if not os.access(path, os.R_OK):
            return self._bad_file(path, "unreadable_file", "cannot read it: Permission denied")
        custom_id, url = self._custom_id(path), _file_url(path)
        source = {"filename": custom_id, "file_data": url} if part_type == "file" else {"url": url}
        content = [{"type": part_type, part_type: source}, {"type": "text", "text": self._prompt}]
        body = self._extra_body | {"messages": [{"role": "user", "content": content}]}
        return RequestRow(
            # The URL is left out, so that the folder may move between runs.
            id=row_id(custom_id, self._prompt, json.dumps(self._extra_body)),
            custom_id=custom_id,
            place=custom_id,
            url=CHAT_URL,
            body=encode_body(body, custom_id),
            media_bytes=status.st_size,
        )

    def _bad_file(self, path: Path, code: str, problem: str) -> BadRow:
        name = self._custom_id(path)
        return BadRow(id=row_id(name), custom_id=name, place=name, code=code, problem=problem)

    def _custom_id(self, path: Path) -> str:
        """A byte that is not UTF-8 is spelled as `\\xe9`, which any JSON reader accepts."""
        return os.fsencode(path.relative_to(self._folder)).decode(errors="backslashreplace")


def _file_url(path: Path) -> str:
    """Escapes only ASCII, because escapes are read as UTF-8 and a name need not be."""
    return "file://" + "".join(quote(c) if c.isascii() else c for c in str(path))
