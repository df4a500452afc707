"""A DecodePool's process: `python -m mmserve.vision.decode_process SOCKET_FD`.

It imports a library once and forks for each job. A job therefore starts quickly, is not affected
by earlier files, and frees all of its memory. If a fork dies, the process exits as a shell would,
with 128 plus the signal's number.

Messages are pickles with their length in front. A job is followed by the file's pieces and None,
and is answered by its results and None, or by a RequestError.
"""

import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

from mmserve.config import GIB
from mmserve.fork_server import limit_fork
from mmserve.request_errors import RequestError

LENGTH_BYTES = 8
MAX_MEMORY_BYTES = 4 * GIB


class Job(NamedTuple):
    function: str  # a module of this package, a dot, and a generator that takes the file first
    arguments: tuple[object, ...]
    path: Path | None  # set if the file is read in place
    cpu_seconds: float


def framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The front end may still be draining.
    with connection.makefile("rb") as incoming, suppress(EOFError, ConnectionError):
        while True:
            job: Job = _receive(incoming)
            module, _, name = job.function.partition(".")
            function = getattr(import_module(f"mmserve.vision.{module}"), name)
            # The file stays on disk, so that a job's memory does not follow its size.
            with tempfile.TemporaryFile() as file:
                while (piece := _receive(incoming)) is not None:
                    file.write(piece)
                file.flush()
                if not (fork := os.fork()):
                    try:
                        _run(job, function, file, connection)
                    finally:
                        os._exit(0)
                if code := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]):
                    sys.exit(128 + abs(code))


def _receive(incoming: IO[bytes]) -> Any:
    length = int.from_bytes(incoming.read(LENGTH_BYTES))
    if not length or len(data := incoming.read(length)) < length:
        raise EOFError
    return pickle.loads(data)


def _run(
    job: Job, function: Callable[..., Iterator[object]], file: IO[bytes], connection: socket.socket
) -> None:
    limit_fork(job.cpu_seconds, MAX_MEMORY_BYTES)
    last: RequestError | None = None
    try:
        for result in function(job.path.open("rb") if job.path else file, *job.arguments):
            connection.sendall(framed(result))
    except RequestError as error:
        last = error
    except MemoryError:
        last = RequestError(f"decoding it takes over {MAX_MEMORY_BYTES // GIB} GiB of memory")
    except Exception as error:  # The libraries raise many types on bad data.
        cause = getattr(error, "strerror", None) or str(error)[:200]
        last = RequestError(f"the file is damaged or cut short ({cause})")
    signal.setitimer(signal.ITIMER_PROF, 0)
    connection.sendall(framed(last))


if __name__ == "__main__":
    main()
