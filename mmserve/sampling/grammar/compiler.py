"""Compiles grammars in other processes: xgrammar cannot be interrupted, and it can crash."""

import hashlib
import os
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future
from multiprocessing.connection import Connection

from mmserve.request import EngineError, Grammar, RequestError

_CACHE_BYTES = 256 * 2**20
_CACHE_ENTRIES = 1024
_AT_ONCE = 4


def grammar_vocabulary(token_bytes: list[bytes], eos_token_ids: Collection[int]) -> list[bytes]:
    """An end token is never text, even if its tokenizer does not call it special."""
    return [b"" if i in eos_token_ids else data for i, data in enumerate(token_bytes)]


class GrammarCompiler:
    """Starts its process when first needed. Threads may share one."""

    def __init__(self, vocabulary: list[bytes], timeout: float) -> None:
        self._vocabulary, self._timeout = vocabulary, timeout
        self._cache: OrderedDict[bytes, Future[Grammar]] = OrderedDict()  # oldest use first
        self._cache_lock, self._process_lock = threading.Lock(), threading.Lock()
        self._slots = threading.Semaphore(_AT_ONCE)
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def compile(self, source: str, param: str, cancelled: threading.Event | None = None) -> Grammar:
        """Requests that bring the same source at the same time share one compilation."""
        key, mine = hashlib.sha256(source.encode()).digest(), Future[Grammar]()
        with self._cache_lock:
            future = self._cache.setdefault(key, mine)
            self._cache.move_to_end(key)
        if future is mine:
            try:
                with self._slots:
                    grammar = Grammar(key, self._run(source))
            except BaseException as error:
                with self._cache_lock:
                    del self._cache[key]
                    mine.set_exception(error)
            else:
                mine.set_result(grammar)
                self._trim()
        try:
            return future.result()
        except RequestError as error:
            raise RequestError(f"{param} {error}", param) from None

    def close(self) -> None:
        with self._process_lock:
            self._closed = True
            self._stop()

    def _run(self, source: str) -> bytes:
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as job:
            with theirs, self._process_lock:
                self._hand_over(theirs)
            try:
                job.send((source, self._timeout))
                reply: bytes | str = job.recv()
            except (EOFError, OSError):
                if self._closed:
                    raise EngineError("the engine has stopped") from None
                reply = (
                    f"is too complex: it took over {self._timeout:g} seconds (grammar_timeout) "
                    "or too much memory to compile"
                )
        if isinstance(reply, str):
            raise RequestError(reply)
        return reply

    def _hand_over(self, job: socket.socket) -> None:
        if self._closed:
            raise EngineError("the engine has stopped")
        try:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._start()
            socket.send_fds(self._control, [b"j"], [job.fileno()])
        except OSError as error:
            self._stop()
            raise EngineError("the grammar compiler cannot start: it needs xgrammar") from error

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            module = "mmserve.sampling.grammar.compiler_process"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                process_group=0,
                # It forks, which is safe only without threads.
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        with Connection(os.dup(self._control.fileno())) as setup:
            setup.send(self._vocabulary)
        if not self._control.recv(1):
            raise ConnectionError

    def _stop(self) -> None:
        if self._process:
            self._control.close()  # at which it ends itself and its children
            self._process.wait()
            self._process = None

    def _trim(self) -> None:
        with self._cache_lock:
            sizes = {key: len(f.result().data) for key, f in self._cache.items() if f.done()}
            total = sum(sizes.values())
            for key, size in sizes.items():
                if total > _CACHE_BYTES or len(self._cache) > _CACHE_ENTRIES:
                    del self._cache[key]
                    total -= size
