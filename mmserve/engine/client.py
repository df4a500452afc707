"""The front end's interface to an engine, and the client for an engine in a child process."""

import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Protocol

from mmserve.engine.commands import Command
from mmserve.engine.messages import Abort, Heartbeat, Reply, Submit, Update
from mmserve.request import EngineInfo, EngineStats, Event, Failure, Request
from mmserve.request_errors import EngineError

logger = logging.getLogger("mmserve")

_WATCH_SECONDS = 0.5


@dataclass
class _Listener:
    on_event: Callable[[Event], None]
    open_choices: int


class EngineClient(Protocol):
    """Every submitted request ends exactly once: with each choice's last Delta, or a Failure."""

    pid: int  # Of the engine's process, for the log.
    stats: EngineStats
    alive: bool

    def send(self, message: object) -> None:
        """Passes the engine a start-up message, before `wait_until_ready`."""

    def wait_until_ready(self) -> EngineInfo: ...

    def submit(self, requests: Sequence[Request], on_event: Callable[[Event], None]) -> None:
        """Takes prompts with the same params. Never blocks; `on_event` runs on another thread."""

    def abort(self, request_id: str) -> None: ...

    def call(self, command: Command) -> Future[None]:
        """Never blocks. The future raises ConfigError if the engine refuses, or EngineError."""

    def on_death(self, callback: Callable[[], None]) -> None:
        """Calls `callback` once the engine has died, unless `close` stopped it."""

    def close(self) -> None: ...


class ProcessClient:
    """An EngineClient that starts the engine as a child process, and talks to it over a socket."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # Not multiprocessing, which would run the caller's main script again. -P keeps the
            # working directory off the import path.
            command = [sys.executable, "-P", "-m", "mmserve.engine.process", str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, process_group=0
            )
        self._connection = Connection(ours.detach())
        self.pid = self._process.pid
        self.stats = EngineStats()
        self.alive = True
        self._closing = False
        self._heartbeat_timeout = math.inf  # Each heartbeat carries the real value.
        self._silent_seconds = 0.0
        self._lock = threading.Lock()
        self._listeners: dict[str, _Listener] = {}
        self._calls: deque[Future[None]] = deque()  # in the order of the replies to come
        self._death_callbacks: list[Callable[[], None]] = []
        self._outbox: SimpleQueue[object] = SimpleQueue()
        threading.Thread(target=self._write, name="mmserve-writer", daemon=True).start()
        threading.Thread(target=self._watch_heartbeat, name="mmserve-watchdog", daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def wait_until_ready(self) -> EngineInfo:
        try:
            reply: EngineInfo | Exception = self._receive()
        except (EOFError, OSError):
            self._kill()
            status = self._process.wait()
            raise EngineError(f"the engine exited with status {status} while loading") from None
        if isinstance(reply, Exception):
            raise reply
        threading.Thread(target=self._read, name="mmserve-reader", daemon=True).start()
        return reply

    def submit(self, requests: Sequence[Request], on_event: Callable[[Event], None]) -> None:
        with self._lock:
            self._check_alive()
            for request in requests:
                self._listeners[request.id] = _Listener(on_event, request.params.n)
        self.send(Submit(tuple(requests)))

    def abort(self, request_id: str) -> None:
        if request_id in self._listeners:
            self.send(Abort(request_id))

    def call(self, command: Command) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # A command that was sent cannot be called back.
        with self._lock:
            self._check_alive()
            self._calls.append(done)
            self.send(command)
        return done

    def on_death(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._death_callbacks.append(callback)
            died = not (self.alive or self._closing)
        if died:
            callback()

    def close(self) -> None:
        self._closing, self.alive = True, False
        self._kill()  # The engine has no state to save.
        self._process.wait()
        self.send(None)

    def _kill(self) -> None:
        """Kills the engine's process group, which includes its workers."""
        if self._process.returncode is None:  # Once it is reaped, its pid may be reused.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _receive(self) -> Any:
        while True:
            message = self._connection.recv()
            self._silent_seconds = 0.0
            if not isinstance(message, Heartbeat):
                return message
            self._heartbeat_timeout = message.patience

    def _watch_heartbeat(self) -> None:
        """Counts ticks and not wall time, so that suspending the machine causes no timeout."""
        while self._silent_seconds <= self._heartbeat_timeout:
            time.sleep(_WATCH_SECONDS)
            self._silent_seconds += _WATCH_SECONDS
            if not self.alive:
                return
        logger.error(
            "the engine has been silent for %g s (--rank-timeout)", self._heartbeat_timeout
        )
        self._kill()
        # A process that is stuck in a driver outlives the kill, and would keep the reader waiting.
        with socket.socket(fileno=os.dup(self._connection.fileno())) as ours:
            ours.shutdown(socket.SHUT_RDWR)

    def _check_alive(self) -> None:
        if not self.alive:
            raise EngineError("the engine has stopped")

    def _write(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while (message := self._outbox.get()) is not None:
                    self._connection.send(message)
        finally:
            self._kill()  # The reader thread then sees the end of file, and fails the requests.

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    if isinstance(message := self._receive(), Reply):
                        self._finish_call(message)
                    else:
                        self._dispatch(message)
        finally:
            self._kill()
            self._fail_everything()

    def _dispatch(self, update: Update) -> None:
        self.stats = update.stats
        for delta in update.deltas:
            listener = self._listeners[delta.request_id]
            listener.open_choices -= delta.num_finished
            if not listener.open_choices:
                del self._listeners[delta.request_id]
            _notify(listener, delta)

    def _finish_call(self, reply: Reply) -> None:
        done = self._calls.popleft()
        if reply.error:
            done.set_exception(reply.error)
        else:
            done.set_result(None)

    def _fail_everything(self) -> None:
        with self._lock:
            self.alive = False
            listeners, self._listeners = self._listeners, {}
            callbacks = [] if self._closing else list(self._death_callbacks)
        message = "the engine was stopped" if self._closing else "the engine died"
        for request_id, listener in listeners.items():
            _notify(listener, Failure(request_id, message))
        for done in self._calls:
            done.set_exception(EngineError(message))
        for callback in callbacks:
            callback()


def _notify(listener: _Listener, event: Event) -> None:
    try:
        listener.on_event(event)
    except Exception:  # A bug in one listener must not end other requests.
        logger.exception("a request's listener failed")
