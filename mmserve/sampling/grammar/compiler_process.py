"""The grammar compiler's process: `python -m mmserve.sampling.grammar.compiler_process SOCKET_FD`.

It imports xgrammar once and forks for each grammar, so a crash or a timeout costs no other
request anything, and all the memory comes back.
"""

import ast
import contextlib
import json
import os
import random
import re
import resource
import signal
import socket
import sys
import zlib
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import xgrammar

from mmserve.request import RequestError
from mmserve.sampling.grammar.matcher import Matcher, Vocabulary
from mmserve.sampling.grammar.regex import as_ebnf

_MEMORY_BYTES = 4 * 2**30
_LARGEST_RESULT_BYTES = 256 * 2**20
_TRIAL_TOKENS = 64
# xgrammar lets control characters and encoded surrogates into a string of bounded length.
_COUNTED_CHARACTER = r"[^\"\\\r\n]"
_JSON_CHARACTER = r"[^\"\\\0-\x1f\ud800-\udfff]"  # only a negated class compiles quickly
_PATTERN_RULE = re.compile(r'^(\S+ ::= )Regex\(("(?:[^"\\]|\\.)*"), json_string=true\)', re.M)
_SPACES = r"whitespace\w*\{0, \d+\} "
_SPACED_RULE = re.compile(rf"^(\S+) ::= \(\({_SPACES}", re.M)
_AFTER_COMMA = re.compile(rf'"," {_SPACES}(\w+)')
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    with Connection(os.dup(control.fileno())) as setup:
        vocabulary = Vocabulary(setup.recv())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children need no reaping
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front end may still have answers to end
    with contextlib.suppress(OSError):
        control.send(b"r")
        while jobs := socket.recv_fds(control, 1, 1)[1]:
            if not os.fork():
                try:
                    control.close()
                    _serve(Connection(jobs[0]), vocabulary)
                finally:
                    os._exit(0)
            os.close(jobs[0])
    os.killpg(os.getpid(), signal.SIGKILL)  # the front end is gone


def compile_source(source: str, vocabulary: Vocabulary) -> xgrammar.CompiledGrammar:
    tag = {"type": "structural_tag", "format": _with_exact_strings(json.loads(source))}
    compiler = xgrammar.GrammarCompiler(vocabulary.info, max_threads=1, cache_enabled=False)
    return compiler.compile_structural_tag(json.dumps(tag, ensure_ascii=False))


def _serve(job: Connection, vocabulary: Vocabulary) -> None:
    source, timeout = job.recv()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, timeout)  # the kernel kills it, wherever it is
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # xgrammar's warnings quote the request
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a lower limit may be in force already
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    reply: bytes | str
    try:
        serialised = compile_source(source, vocabulary).serialize_json().encode()
        if len(serialised) > _LARGEST_RESULT_BYTES:
            raise RequestError("it is too complex")
        reply = zlib.compress(serialised, 1)
        _try_out(Matcher(vocabulary, vocabulary.load(reply)))
    except Exception as error:  # xgrammar raises several types
        reply = f"cannot be compiled: {_LOG_PREFIX.sub('', str(error)).strip()[:500]}"
    signal.setitimer(signal.ITIMER_REAL, 0)
    job.send(reply)


def _try_out(matcher: Matcher) -> None:
    """Do what the engine will do, here where a crash is harmless and a fault can be refused."""
    state, chance = matcher.look_ahead(), random.Random(0)
    if state != "open":
        raise RequestError("it matches no text")
    for _ in range(_TRIAL_TOKENS):
        token_id = int(chance.choice(np.flatnonzero(matcher.allowed((), ()))))
        if matcher.rules_out(token_id):
            continue
        state = matcher.advance(token_id)
        if state in ("stuck", "too slow"):
            raise RequestError("it has a dead end, or is too slow to follow")
        if state == "finished":
            return


def _with_exact_strings(tag: dict[str, Any]) -> dict[str, Any]:
    if tag["type"] == "json_schema":
        whole = json.dumps({"type": "structural_tag", "format": tag}, ensure_ascii=False)
        rules = _PATTERN_RULE.sub(_exact_pattern, str(xgrammar.Grammar.from_structural_tag(whole)))
        rules = _without_doubled_spaces(rules.replace(_COUNTED_CHARACTER, _JSON_CHARACTER))
        return {"type": "grammar", "grammar": rules}
    for key in tag.keys() & {"elements", "tags"}:
        tag[key] = [_with_exact_strings(inner) for inner in tag[key]]
    if "content" in tag:
        tag["content"] = _with_exact_strings(tag["content"])
    return tag


def _without_doubled_spaces(rules: str) -> str:
    """Where a pattern or a schema governs an object's names, whitespace follows a comma twice."""
    spaced = set(_SPACED_RULE.findall(rules))
    return _AFTER_COMMA.sub(lambda use: f'"," {use[1]}' if use[1] in spaced else use[0], rules)


def _exact_pattern(rule: re.Match[str]) -> str:
    """xgrammar's automata for a schema's patterns get groups wrong: (ab+)? matches a lone b."""
    expression = as_ebnf(ast.literal_eval(rule[2].replace("\\?", "?")))  # C's escapes, less one
    return f"{rule[1]}({expression})" if expression else rule[0]


if __name__ == "__main__":
    main()
