"""Opens a file:// URL, from the allowed folder only."""

import os
import stat
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from mmserve.request_errors import RequestError


def open_file(url: str, folder: Path | None) -> BinaryIO:
    if folder is None:
        raise RequestError("local files are not allowed (--allowed-local-media-path)")
    try:
        return _open_within(url, folder.resolve())
    except (OSError, ValueError):
        # Every cause gets the same message, so that it does not reveal which files exist.
        raise RequestError("there is no such file under --allowed-local-media-path") from None


def _open_within(url: str, folder: Path) -> BinaryIO:
    parts = urlsplit(url)
    path = Path(os.path.realpath(unquote(parts.path), strict=True))
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(folder):
        raise PermissionError
    file = open(path, "rb", opener=_open_nonblocking)  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise PermissionError
    return file


def _open_nonblocking(path: str, flags: int) -> int:
    """Opening a named pipe would otherwise wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
