"""Grammars compiled in the test's own process."""

import functools
import zlib

from mmserve.request import Grammar
from mmserve.sampling.grammar.compiler_process import compile_source
from mmserve.sampling.grammar.matcher import Vocabulary


@functools.cache
def compiled_grammar(token_bytes, source):
    grammar = compile_source(source, Vocabulary(list(token_bytes)))
    return Grammar(source.encode(), zlib.compress(grammar.serialize_json().encode()))
