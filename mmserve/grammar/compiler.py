"""Compiles grammars in subprocesses, because xgrammar cannot be interrupted and can crash."""

import contextlib
import hashlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import IO

import psutil

from mmserve.bounded_cache import BoundedCache
from mmserve.fork_server import start_fork_server
from mmserve.request import Grammar
from mmserve.request_errors import Cancelled, EngineError, RequestError

PID_BYTES = 8

_CACHE_BYTES = 256 * 2**20
_CACHE_ENTRIES = 1024
_SLOTS = 4
# Extra slots with a short timeout let a small grammar through when slow ones fill the others.
_QUICK_SLOTS, _QUICK_SECONDS = 2, 2.0
_POLL_SECONDS = 0.05
_FROZEN_SECONDS = 10.0

logger = logging.getLogger("mmserve")


def grammar_vocabulary(token_bytes: list[bytes], eos_token_ids: Collection[int]) -> list[bytes]:
    """Blanks the EOS tokens, which are never text even if the tokenizer treats them as such."""
    return [b"" if i in eos_token_ids else data for i, data in enumerate(token_bytes)]


@dataclass
class _Job:
    """One compilation. It is cancelled once no request waits for it."""

    key: bytes
    source: str
    result: Future[Grammar] = field(default_factory=Future)
    num_waiting: int = 0


class _CompilerLost(Exception):
    """The compiler process froze or died, so the grammar itself may be fine."""


class GrammarCompiler:
    """The client of the compiler process, which it starts on first use. It is thread-safe."""

    def __init__(self, vocabulary: list[bytes], timeout: float) -> None:
        self._vocabulary, self._timeout = vocabulary, timeout
        self._cache: BoundedCache[Grammar] = BoundedCache(
            _CACHE_BYTES, _CACHE_ENTRIES, lambda grammar: len(grammar.data)
        )
        self._jobs: dict[bytes, _Job] = {}
        self._cache_lock, self._process_lock = threading.Lock(), threading.Lock()
        self._slots = threading.Semaphore(_SLOTS)
        self._quick_slots = threading.Semaphore(_QUICK_SLOTS)
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def compile(self, source: str, param: str, cancelled: threading.Event | None = None) -> Grammar:
        """Concurrent requests with the same source share one compilation. Errors name `param`."""
        key = hashlib.sha256(source.encode()).digest()
        with self._cache_lock:
            if cached := self._cache.get(key):
                return cached
            job = self._jobs.get(key) or _Job(key, source)
            job.num_waiting += 1
            if key not in self._jobs:
                threading.Thread(None, self._work, "mmserve-compile", [job], daemon=True).start()
                self._jobs[key] = job
        try:
            while not wait([job.result], _POLL_SECONDS).done:
                if cancelled and cancelled.is_set():
                    raise Cancelled
            return job.result.result()
        except RequestError as error:
            raise RequestError(f"{param} {error}", param) from None
        finally:
            with self._cache_lock:
                job.num_waiting -= 1
                if not job.num_waiting:
                    del self._jobs[key]

    def close(self) -> None:
        with self._process_lock:
            self._closed = True
            self._stop()

    def _work(self, job: _Job) -> None:
        try:
            grammar = Grammar(job.key, self._schedule(job))
            with self._cache_lock:
                self._cache.put(job.key, grammar)
        except BaseException as error:
            job.result.set_exception(error)
        else:
            job.result.set_result(grammar)

    def _schedule(self, job: _Job) -> bytes:
        """Compiles in a normal slot, or first tries a quick slot if all normal ones are busy.

        A grammar's size does not predict its compile time, so only an attempt can tell.
        """
        with self._slot(job, self._slots, self._quick_slots) as slots:
            is_quick = slots is self._quick_slots and self._timeout > _QUICK_SECONDS
            reply = self._run(job, _QUICK_SECONDS if is_quick else self._timeout)
        if reply is None and is_quick:
            with self._slot(job, self._slots):
                reply = self._run(job, self._timeout)
        if isinstance(reply, bytes):
            return reply
        raise RequestError(
            reply
            or f"is too complex: it took over {self._timeout:g} seconds of processor time "
            "(grammar_timeout) or too much memory to compile"
        )

    @contextlib.contextmanager
    def _slot(self, job: _Job, *kinds: threading.Semaphore) -> Iterator[threading.Semaphore]:
        """Acquires the first of `kinds` that has a free slot, or else waits for the last."""
        while not (slots := next((s for s in kinds if s.acquire(blocking=False)), None)):
            self._raise_if_cancelled(job)
            if (slots := kinds[-1]).acquire(timeout=_POLL_SECONDS):
                break
        try:
            yield slots
        finally:
            slots.release()

    def _raise_if_cancelled(self, job: _Job) -> None:
        if self._closed:
            raise EngineError("the engine has stopped")
        if not job.num_waiting:
            raise Cancelled

    def _run(self, job: _Job, seconds: float) -> bytes | str | None:
        """Returns the grammar, an error message, or None if the fork timed out or crashed."""
        for _ in range(2):
            ours, theirs = socket.socketpair()
            with ours:
                with theirs, self._process_lock:
                    self._raise_if_cancelled(job)
                    process = self._send_connection(theirs)
                try:
                    return self._exchange(job, seconds, ours, process)
                except _CompilerLost as error:
                    with self._process_lock:
                        self._raise_if_cancelled(job)
                        if process is self._process:
                            logger.warning("Replacing the grammar compiler, which %s", error)
                            self._stop()
        raise EngineError("the grammar compiler froze or died twice; the log has the cause")

    def _exchange(
        self, job: _Job, seconds: float, connection: socket.socket, process: subprocess.Popen[bytes]
    ) -> bytes | str | None:
        """Receives the fork's pid, sends it the job, and receives its reply.

        Every socket call has a short timeout, so that cancellation and freezes are noticed.
        """
        outgoing, received = memoryview(pickle.dumps((job.source, seconds))), bytearray()
        watchdog, fork = _Watchdog(process.pid), None
        connection.settimeout(_POLL_SECONDS)
        try:
            while True:
                self._raise_if_cancelled(job)
                try:
                    if fork and outgoing:
                        outgoing = outgoing[connection.send(outgoing) :]
                    elif chunk := connection.recv(2**20):
                        received += chunk
                    else:
                        break
                except TimeoutError:
                    watchdog.poll()
                except OSError:
                    break
                if not fork and len(received) >= PID_BYTES:
                    watchdog = fork = _Watchdog(int.from_bytes(received[:PID_BYTES]))
        finally:
            if fork:
                fork.kill()
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            reply: bytes | str = pickle.loads(received[PID_BYTES:])
            return reply
        with self._process_lock:
            if not fork or process is not self._process or process.poll() is not None:
                raise _CompilerLost("has died")
        return None

    def _send_connection(self, connection: socket.socket) -> subprocess.Popen[bytes]:
        if self._process:
            with contextlib.suppress(OSError):  # It has died, or has stopped reading.
                socket.send_fds(self._control, [b"j"], [connection.fileno()])
                return self._process
        self._stop()
        try:
            self._process = self._start()
            socket.send_fds(self._control, [b"j"], [connection.fileno()])
        except OSError as error:
            raise EngineError(f"the grammar compiler cannot start: {error}") from error
        return self._process

    def _start(self) -> subprocess.Popen[bytes]:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            process = start_fork_server("mmserve.grammar.compiler_process", theirs, subprocess.PIPE)
        threading.Thread(target=self._send_vocabulary, args=[process.stdin], daemon=True).start()
        return process

    def _send_vocabulary(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            pickle.dump(self._vocabulary, pipe)

    def _stop(self) -> None:
        if self._process:
            if self._process.poll() is None:
                # SIGKILL also ends a frozen process.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._control.close()
            self._process = None


class _Watchdog:
    """Detects a frozen process by its CPU time, which keeps rising in a merely slow one."""

    def __init__(self, pid: int) -> None:
        self._process, self._cpu_seconds, self._idle_seconds = None, -1.0, 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    def poll(self) -> None:
        # Counting polls, not wall time, keeps a pause of the whole server from looking like a
        # freeze.
        self._idle_seconds += _POLL_SECONDS
        with contextlib.suppress(psutil.NoSuchProcess):
            if (
                self._process
                and (cpu_seconds := sum(self._process.cpu_times()[:2])) != self._cpu_seconds
            ):
                self._cpu_seconds, self._idle_seconds = cpu_seconds, 0.0
        if self._idle_seconds > _FROZEN_SECONDS:
            raise _CompilerLost(f"has been frozen for {_FROZEN_SECONDS:g} s")

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.kill()
