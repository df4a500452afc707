"""Buffers a body or a fetched file on disk, until the memory budget admits it."""

import tempfile

from .errors import ApiError

MAX_BYTES_IN_MEMORY = 2**17


class Spool:
    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115

    def write(self, piece: bytes) -> None:
        try:
            self._file.write(piece)
            self._file.flush()
        except OSError as error:
            message = f"the server cannot write to its temporary folder: {error.strerror}"
            raise ApiError(503, message) from None
        self.size += len(piece)

    def take(self) -> bytes:
        with self._file:
            self._file.seek(0)
            return self._file.read()

    def close(self) -> None:
        self._file.close()
