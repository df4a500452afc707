"""The output file, which is also the only record of what is finished."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError

from .rows import LINE_START, row_key


@dataclass(frozen=True)
class StoredRow:
    id: object
    custom_id: str | None
    failed: bool
    line: bytes

    @property
    def key(self) -> str:
        return row_key(self.id, self.custom_id)


class OutputFile:
    """Holds a lock on the file. Nothing in the file changes before `prepare_to_append`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"the output {path} must be a regular file")
        self._path = path
        with self._explaining_errors():
            self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                self._lock(self._fd)
                # Another run may have replaced the file between our open and our lock.
                if not os.path.samestat(os.fstat(self._fd), path.stat()):
                    raise self._in_use()
            except BaseException:
                self.close()
                raise
        self._end_of_rows: int | None = None

    def read(self) -> Iterator[StoredRow]:
        """Yields the whole rows. Anything else is refused, except for a last line that is cut."""
        end_of_rows, cut_line = 0, 0
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                if cut_line:
                    raise self._foreign_line(cut_line)
                try:
                    fields = json.loads(line.decode("utf-8-sig"))
                except (ValueError, RecursionError):
                    if not _looks_cut(line, follows_rows=end_of_rows > 0):
                        raise self._foreign_line(number) from None
                    cut_line = number
                    continue
                if not _is_output_row(fields):
                    raise self._foreign_line(number)
                end_of_rows = file.tell()
                status = (fields.get("response") or {}).get("status_code")
                failed = bool(fields.get("error")) or status != 200
                yield StoredRow(fields.get("id"), fields["custom_id"], failed, line)
        self._end_of_rows = end_of_rows

    def prepare_to_append(self, drop_failed: bool) -> None:
        """Drops a cut last line. The file must have been read to its end."""
        assert self._end_of_rows is not None
        with self._explaining_errors():
            if os.fstat(self._fd).st_size > self._end_of_rows:
                os.ftruncate(self._fd, self._end_of_rows)
            if self._end_of_rows and os.pread(self._fd, 1, self._end_of_rows - 1) != b"\n":
                self.append(b"\n")
            if drop_failed:
                self._drop_failed()

    def append(self, line: bytes) -> None:
        """Unbuffered, so that a kill can cut only the line that is being written."""
        unwritten = memoryview(line)
        with self._explaining_errors():
            while unwritten:
                unwritten = unwritten[os.write(self._fd, unwritten) :]

    def sync(self) -> None:
        with self._explaining_errors():
            os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)

    def _drop_failed(self) -> None:
        """Renames a copy over the file, so that a kill meanwhile loses no answer."""
        target = self._path.resolve()
        fd, name = tempfile.mkstemp(prefix=".mmserve-", dir=target.parent)
        try:
            self._lock(fd)
            with open(fd, "wb", closefd=False) as copy:
                copy.writelines(row.line for row in self.read() if not row.failed)
            os.fsync(fd)
            shutil.copymode(target, name)
            os.replace(name, target)
            self._fd, fd = fd, self._fd
        finally:
            os.close(fd)
            Path(name).unlink(missing_ok=True)

    def _lock(self, fd: int) -> None:
        """The kernel releases the lock however the process ends."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use() from None

    def _in_use(self) -> ConfigError:
        return ConfigError(f"another run is writing to {self._path}")

    def _foreign_line(self, number: int) -> ConfigError:
        return ConfigError(
            f"line {number} of {self._path} is not a row of a batch's output, so the file is left "
            "as it is. Choose another --output-file, or remove that line."
        )

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write to {self._path}: {error.strerror}") from None


def _is_output_row(fields: Any) -> bool:
    return (
        isinstance(fields, dict)
        and fields.keys() >= {"custom_id", "response", "error"}
        and isinstance(fields["custom_id"], str | None)
        and isinstance(fields["response"], dict | None)
    )


def _looks_cut(line: bytes, follows_rows: bool) -> bool:
    """On its own, a broken line must begin as ours do, or it may be someone's other file."""
    if line.startswith(LINE_START):
        return True
    return not line.endswith(b"\n") and (follows_rows or LINE_START.startswith(line))
