"""Decodes videos and PDFs in subprocesses, because FFmpeg and PDFium can crash or hang."""

import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mmserve.fork_server import start_fork_server
from mmserve.request_errors import EngineError, RequestError
from mmserve.vision.decode_process import LENGTH_BYTES, Job, framed
from mmserve.vision.image_file import Check, file_pieces

_POLL_SECONDS = 0.05
_POLLS_PER_LOOK = 20  # Reading a process's CPU time is too slow for every poll.
_FROZEN_SECONDS = 10.0


class DecodePool:
    """Starts processes as they are needed, and keeps the idle ones. It is thread-safe."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._idle: list[_Process] = []
        self._lock = threading.Lock()
        self._closed = False

    def run(
        self, function: str, source: bytes | str | Path, *arguments: object, check: Check
    ) -> Generator[Any, None, None]:
        """Yields what `function(file, *arguments)` yields. It is named as "pdf_file.render"."""
        path = source if isinstance(source, Path) else None
        process, is_reusable = self._take(), False
        process.check = check
        try:
            process.send(Job(function, arguments, path, self._timeout))
            for piece in [] if isinstance(source, Path) else file_pieces(source):
                process.send(piece)
            process.send(None)
            while (reply := process.receive()) is not None:
                if isinstance(reply, RequestError):
                    is_reusable = True
                    raise reply
                yield reply
            is_reusable = True
        except (ConnectionError, EOFError):
            raise self._explain(process.exit_code()) from None
        finally:
            self._give_back(process, is_reusable)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().stop()

    def _take(self) -> "_Process":
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).is_alive():
                    return process
                process.stop()
        try:
            return _Process(min(self._timeout, _FROZEN_SECONDS))
        except OSError as error:
            raise EngineError(f"the media decoder cannot start: {error}") from error

    def _give_back(self, process: "_Process", is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and not self._closed:
                self._idle.append(process)
                return
        process.stop()

    def _explain(self, exit_code: int) -> Exception:
        if exit_code == 128 + signal.SIGPROF:
            return decoding_too_slow(self._timeout)
        if exit_code > 128 or exit_code < 0:
            return RequestError("the decoder crashed on it; the file may be damaged")
        return EngineError("the media decoder failed; the log has the cause")


def decoding_too_slow(timeout: float) -> RequestError:
    return RequestError(
        f"decoding it took over {timeout:g} seconds of processor time (decode_timeout); ask for "
        "fewer frames or pages, or send a smaller file"
    )


class _Process:
    """Every socket call has a short timeout, so that cancellation and freezes are noticed."""

    def __init__(self, frozen_seconds: float) -> None:
        self.check: Check = lambda: None
        self._frozen_seconds = frozen_seconds
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        with theirs:
            self._process = start_fork_server(Job.__module__, theirs, subprocess.DEVNULL)

    def send(self, message: object) -> None:
        self._transfer(self._socket.send, framed(message))

    def receive(self) -> Any:
        self._transfer(self._socket.recv_into, length := bytearray(LENGTH_BYTES))
        self._transfer(self._socket.recv_into, data := bytearray(int.from_bytes(length)))
        return pickle.loads(data)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exit_code(self) -> int:
        """Only for a process that has closed its socket, and so is exiting."""
        return self._process.wait()

    def stop(self) -> None:
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)  # This also ends a frozen fork.
        self._process.wait()
        self._socket.close()

    def _transfer(self, call: Callable[[memoryview], int], data: bytes | bytearray) -> None:
        rest, idle_polls, cpu_seconds = memoryview(data), 0, -1.0
        while rest:
            self.check()
            try:
                if not (count := call(rest)):
                    raise EOFError
                rest, idle_polls = rest[count:], 0
            except TimeoutError:
                # Polls are counted, so that a pause of the whole server is not taken for a freeze.
                idle_polls += 1
                if idle_polls % _POLLS_PER_LOOK:
                    continue
                if (now := self._cpu_seconds()) != cpu_seconds:
                    cpu_seconds, idle_polls = now, 0
                elif idle_polls * _POLL_SECONDS >= self._frozen_seconds:
                    raise RequestError("the decoder froze on it; the file may be damaged") from None

    def _cpu_seconds(self) -> float:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            return sum(sum(one.cpu_times()[:2]) for one in [process, *process.children()])
        return -1.0
