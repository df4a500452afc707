import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mmserve.config import EngineOptions
from mmserve.request import EngineError, RequestError, SamplingParams
from mmserve.sampling.grammar import compiler as compiler_module
from mmserve.sampling.grammar.compiler import GrammarCompiler
from mmserve.sampling.grammar.constraint import constrain

TOKENS = [bytes([byte]) for byte in range(256)]
SLOW = {"choice": [f"{i} is one of many" for i in range(9000)]}


def source(**asked):
    params = SamplingParams(structured_outputs=asked)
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
    monkeypatch.setattr(compiler_module, "_CACHE_ENTRIES", 2)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(compiler.compile, [source(regex="a")] * 4, ["field"] * 4)
    assert all(other is first for other in others)
    second = compiler.compile(source(regex="b"), "field")
    assert compiler.compile(source(regex="a"), "field") is first
    compiler.compile(source(regex="c"), "field")
    assert compiler.compile(source(regex="a"), "field") is first
    assert compiler.compile(source(regex="b"), "field") is not second


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= root"}, "matches no text"),
        ({"grammar": 'root ::= ""'}, "matches no text"),
        ({"grammar": 'root ::= "a" loop\nloop ::= loop'}, "dead end"),
        ({"json": {"$ref": "#"}}, "cannot be compiled"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
    ],
)
def test_faulty_grammars_are_refused(compiler, asked, message):
    with pytest.raises(RequestError, match=message) as caught:
        compiler.compile(source(**asked), "field")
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


def test_the_compiler_dies_with_its_parent_which_needs_no_xgrammar():
    script = f"""
import os, sys
sys.modules.update(xgrammar=None, pydantic=None, fastapi=None)
import mmserve.engine.core, mmserve.engine.llm
from mmserve.sampling.grammar.compiler import GrammarCompiler
compiler = GrammarCompiler([b"a"], 20)
compiler.compile({source(regex="a")!r}, "field")
print(compiler._process.pid, flush=True)
input()
"""
    command = [sys.executable, "-P", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert psutil.pid_exists(int(parent.stdout.readline()))
        parent.kill()
        assert parent.stdout.read() == b""  # the pipe stays open while the compiler lives
