"""The grammar compiler's process: `python -m mmserve.grammar.compiler_process SOCKET_FD`.

It imports xgrammar once and forks for each grammar. A crash or a timeout therefore affects no other
request, and all memory is freed when the fork exits.
"""

import contextlib
import json
import os
import pickle
import random
import re
import signal
import socket
import sys
import zlib
from typing import Any

import numpy as np
import xgrammar

from mmserve.fork_server import limit_fork
from mmserve.grammar.compiler import PID_BYTES
from mmserve.grammar.json_rules import json_ebnf
from mmserve.grammar.matcher import Matcher, Vocabulary
from mmserve.request_errors import RequestError

_MEMORY_BYTES = 4 * 2**30
_MAX_RESULT_BYTES = 256 * 2**20
_MAX_SERIALISED_BYTES = 32 * 2**20
_SMOKE_TEST_TOKENS = 64
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    vocabulary = Vocabulary(pickle.load(sys.stdin.buffer))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Forks then need no reaping.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The front end may still be draining.
    with contextlib.suppress(OSError):
        while jobs := socket.recv_fds(control, 1, 1)[1]:
            if not os.fork():
                try:
                    control.close()
                    _serve(socket.socket(fileno=jobs[0]), vocabulary)
                finally:
                    os._exit(0)
            os.close(jobs[0])
    os.killpg(os.getpid(), signal.SIGKILL)  # The front end has exited.


def compile_source(source: str, vocabulary: Vocabulary) -> xgrammar.CompiledGrammar:
    return vocabulary.compile(_structural_tag(source))


def pack(source: str, vocabulary: Vocabulary) -> bytes:
    """Compiles and smoke-tests a grammar, and returns the bytes that `Vocabulary.load` takes."""
    tag = _structural_tag(source)
    grammar = vocabulary.compile(tag)
    if grammar.memory_size_bytes > _MAX_RESULT_BYTES:
        raise RequestError("it is too complex")
    _smoke_test(Matcher(vocabulary, grammar))
    # xgrammar serialises the whole automaton once for each rule, which takes 500 MB for 128 tools
    # that compile in under a second. Such a grammar is sent as source, and the engine compiles it
    # again. That is safe, since it has just compiled here.
    rules = str(grammar.grammar)
    size = 2 * (rules.count("\n") * len(rules) + grammar.memory_size_bytes)
    text = tag if size > _MAX_SERIALISED_BYTES else grammar.serialize_json()
    return zlib.compress(text.encode(), 1)


def _serve(job: socket.socket, vocabulary: Vocabulary) -> None:
    job.sendall(os.getpid().to_bytes(PID_BYTES))
    source, timeout = pickle.load(job.makefile("rb"))
    limit_fork(timeout, _MEMORY_BYTES)
    reply: bytes | str
    try:
        reply = pack(source, vocabulary)
    except Exception as error:  # xgrammar raises several types.
        reply = f"cannot be compiled: {_LOG_PREFIX.sub('', str(error)).strip()[:500]}"
    signal.setitimer(signal.ITIMER_PROF, 0)
    job.sendall(pickle.dumps(reply))


def _smoke_test(matcher: Matcher) -> None:
    """Samples some tokens as the engine will, while a crash is harmless and a 400 is possible."""
    state, rng = matcher.look_ahead(), random.Random(0)
    if state != "open":
        raise RequestError("it matches no text")
    for _ in range(_SMOKE_TEST_TOKENS):
        token_id = int(rng.choice(np.flatnonzero(matcher.allowed((), ()))))
        if matcher.rules_out(token_id):
            continue
        state = matcher.advance(token_id)
        if state in ("stuck", "too slow"):
            raise RequestError("it has a dead end, or is too slow to follow")
        if state == "finished":
            return


def _structural_tag(source: str) -> str:
    tag = {"type": "structural_tag", "format": _with_json_as_ebnf(json.loads(source))}
    return json.dumps(tag, ensure_ascii=False)


def _with_json_as_ebnf(tag: dict[str, Any]) -> dict[str, Any]:
    if tag["type"] == "json":
        return {"type": "grammar", "grammar": json_ebnf(tag)}
    for key in tag.keys() & {"elements", "tags"}:
        tag[key] = [_with_json_as_ebnf(inner) for inner in tag[key]]
    if "content" in tag:
        tag["content"] = _with_json_as_ebnf(tag["content"])
    return tag


if __name__ == "__main__":
    main()
