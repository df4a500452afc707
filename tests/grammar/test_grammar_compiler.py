import json
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mmserve.config import EngineOptions
from mmserve.grammar import compiler as compiler_module
from mmserve.grammar.compiler import GrammarCompiler
from mmserve.grammar.constraint import constrain
from mmserve.grammar.matcher import Matcher, Vocabulary
from mmserve.inputs.tools import choose_tools, parse_functions
from mmserve.reply_format import HERMES
from mmserve.request_errors import Cancelled, EngineError, RequestError
from mmserve.sampling_params import SamplingParams

TOKENS = [bytes([byte]) for byte in range(256)]
SLOW = {"choice": [f"{i} is one of many" for i in range(9000)]}


def source(**spec):
    params = SamplingParams(structured_outputs=spec)
    return constrain(params, None, EngineOptions("")).source("never")


@pytest.fixture(scope="module")
def compiler():
    compiler = GrammarCompiler(TOKENS, timeout=20)
    yield compiler
    process = compiler._process
    compiler.close()
    assert process.poll() is not None
    with pytest.raises(EngineError):
        compiler.compile(source(regex="late"), "field")


def test_one_compilation_is_shared_and_the_cache_is_bounded(compiler, monkeypatch):
    monkeypatch.setattr(compiler._cache, "_max_entries", 2)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(compiler.compile, [source(regex="a")] * 4, ["field"] * 4)
    assert all(other is first for other in others)
    second = compiler.compile(source(regex="b"), "field")
    assert compiler.compile(source(regex="a"), "field") is first
    compiler.compile(source(regex="c"), "field")
    assert compiler.compile(source(regex="a"), "field") is first
    assert compiler.compile(source(regex="b"), "field") is not second


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= root"}, "matches no text"),
        ({"grammar": 'root ::= ""'}, "matches no text"),
        ({"grammar": 'root ::= "a" loop\nloop ::= loop'}, "dead end"),
        ({"grammar": "root ::= ("}, "cannot be compiled"),
    ],
)
def test_faulty_grammars_are_refused(compiler, spec, message):
    with pytest.raises(RequestError, match=message) as caught:
        compiler.compile(source(**spec), "field")
    assert caught.value.param == "field"
    assert ".cc:" not in str(caught.value)


def test_the_deadline_ends_only_the_slow_grammar(compiler, monkeypatch):
    compiler.compile(source(regex="warm"), "field")
    process = compiler._process
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_timeout", 0.005)
        with pytest.raises(RequestError, match="grammar_timeout"):
            compiler.compile(source(**SLOW), "field")
    assert compiler.compile(source(regex="after"), "field").data
    assert compiler._process is process


def test_a_killed_compiler_is_started_again(compiler):
    compiler.compile(source(regex="warm"), "field")
    compiler._process.kill()
    compiler._process.wait()
    assert compiler.compile(source(regex="again"), "field").data


def until(condition):
    while not (result := condition()):
        time.sleep(0.01)
    return result


def forks(compiler):
    return psutil.Process(compiler._process.pid).children()


def slow(number):
    return source(choice=[f"{number}", *SLOW["choice"]])


def frozen_forks(compiler, count):
    """Suspends the forks that have started compiling, so that they hold their slots."""

    def busy():
        found = [fork for fork in forks(compiler) if fork.cpu_times().user > 0.02]
        for fork in found:
            fork.suspend()
        return len(found) == count and found

    return until(busy)


@pytest.fixture
def pool(compiler):
    compiler.compile(source(regex=f"{time.time_ns()}"), "field")
    until(lambda: not forks(compiler))
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_the_timeout_counts_only_cpu_time(compiler, pool, monkeypatch):
    paused = []

    def pause_once(_):
        for fork in [] if paused else forks(compiler):
            if fork.cpu_times().user > 0.01:  # Its CPU timer has started.
                fork.suspend()
                time.sleep(2)
                fork.resume()
                paused.append(fork)

    monkeypatch.setattr(compiler, "_timeout", 2)
    monkeypatch.setattr(compiler_module, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(compiler_module._Watchdog, "poll", pause_once)
    assert compiler.compile(source(choice=SLOW["choice"][:1500]), "field").data
    assert paused


def test_a_frozen_compiler_is_replaced_and_the_grammar_tried_again(compiler, pool, monkeypatch):
    monkeypatch.setattr(compiler_module, "_FROZEN_SECONDS", 0.5)
    frozen = compiler._process
    psutil.Process(frozen.pid).suspend()
    result = pool.submit(compiler.compile, source(regex="thawed"), "field")
    until(lambda: compiler._process is not frozen)
    monkeypatch.undo()
    assert result.result().data
    assert frozen.poll() is not None


def test_a_second_freeze_is_an_engine_error_and_close_does_not_block(monkeypatch):
    monkeypatch.setattr(compiler_module, "_FROZEN_SECONDS", 0.2)
    compiler, started = GrammarCompiler(TOKENS, 20), []

    def start_frozen():
        started.append(GrammarCompiler._start(compiler))
        psutil.Process(started[-1].pid).suspend()
        return started[-1]

    monkeypatch.setattr(compiler, "_start", start_frozen)
    with pytest.raises(EngineError, match="froze"):
        compiler.compile(source(regex="a"), "field")
    monkeypatch.setattr(compiler_module, "_FROZEN_SECONDS", 1000)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(compiler.compile, source(regex="a"), "field")
        until(lambda: len(started) == 3)
        compiler.close()
        assert "stopped" in str(result.exception())
    assert all(process.poll() is not None for process in started)


def test_compilation_is_cancelled_with_its_last_request(compiler, pool):
    cancellations = [threading.Event(), threading.Event()]
    first, second = (
        pool.submit(compiler.compile, slow(0), "field", event) for event in cancellations
    )
    (fork,) = frozen_forks(compiler, 1)
    until(lambda: [job.num_waiting for job in compiler._jobs.values()] == [2])
    process = compiler._process
    cancellations[0].set()
    assert isinstance(first.exception(), Cancelled)
    assert compiler.compile(source(regex="meanwhile"), "field").data
    assert fork.is_running() and not second.done()
    cancellations[1].set()
    assert isinstance(second.exception(), Cancelled)
    until(lambda: not fork.is_running())
    assert compiler._process is process


def test_a_small_grammar_passes_the_slow_ones(compiler, pool, monkeypatch):
    monkeypatch.setattr(compiler_module, "_FROZEN_SECONDS", 1000)
    cancelled = threading.Event()
    results = [pool.submit(compiler.compile, slow(i), "field", cancelled) for i in range(4)]
    frozen_forks(compiler, 4)
    assert compiler.compile(source(regex="small"), "field").data
    # A grammar that times out in a quick slot is not refused, but waits for a normal one.
    monkeypatch.setattr(compiler_module, "_QUICK_SECONDS", 0.001)
    late = pool.submit(compiler.compile, source(choice=SLOW["choice"][:500]), "field")
    with pytest.raises(TimeoutError):
        late.result(0.5)
    cancelled.set()
    assert late.result().data
    assert all(isinstance(result.exception(), Cancelled) for result in results)


def test_many_strict_tools_share_their_rules_and_are_sent_as_source(compiler):
    def compiled(count):
        schema = {"properties": {"a": {"type": "string"}, "b": {"format": "email"}}}
        functions = [{"name": f"f{i}", "strict": True, "parameters": schema} for i in range(count)]
        offered = parse_functions([{"function": function} for function in functions])
        tools = choose_tools(offered, "required", True, HERMES)
        text = constrain(SamplingParams(), tools, EngineOptions("")).source("never")
        return compiler.compile(text, "tools").data

    vocabulary, data = Vocabulary(TOKENS), compiled(128)
    one, many = vocabulary.load(compiled(1)), vocabulary.load(data)
    assert many.memory_size_bytes < 16 * one.memory_size_bytes
    assert json.loads(zlib.decompress(data))["type"] == "structural_tag"
    matcher = Matcher(vocabulary, many)
    call = HERMES.head("f127") + '{"b": "a@b.org"}' + HERMES.tail
    assert {matcher.advance(byte) for byte in call.encode()} == {"open"}


def test_the_compiler_dies_with_its_parent_which_needs_no_xgrammar():
    script = f"""
import os, sys
sys.modules.update(xgrammar=None, pydantic=None, fastapi=None)
import mmserve.engine.core, mmserve.engine.llm
from mmserve.grammar.compiler import GrammarCompiler
compiler = GrammarCompiler([b"a"], 20)
compiler.compile({source(regex="a")!r}, "field")
print(compiler._process.pid, flush=True)
input()
"""
    command = [sys.executable, "-P", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert psutil.pid_exists(int(parent.stdout.readline()))
        parent.kill()
        assert parent.stdout.read() == b""  # The pipe stays open while the compiler lives.
