"""Grammars compiled in the test's own process, and random walks through them."""

import functools
import json
import random
import zlib
from decimal import Decimal

import jsonschema
import numpy as np
import referencing

from mmserve.config import EngineOptions
from mmserve.grammar.compiler_process import compile_source
from mmserve.grammar.constraint import constrain
from mmserve.grammar.matcher import Matcher, Vocabulary
from mmserve.request import Grammar
from mmserve.sampling_params import SamplingParams

TOKENS = [bytes([byte]) for byte in range(256)] + [b"", "é".encode(), b'",', b"\\u0061", b'\t"']
TOKENS += [b'.png"', b"000"]
END = 256
VOCABULARY = Vocabulary(TOKENS)
# Random walks favour tokens that close a value, and tokens that are likely to break one.
WEIGHTS = np.array([12.0 if t and t[:1] in b'"]},\\a\xc3\xed' else 1.0 for t in TOKENS])
WEIGHTS[[ord('"'), END, -2]] = 60, 3, 20
# For large schemas, these weights give little whitespace and many values that are not strings.
LARGE_SCHEMA_WEIGHTS = WEIGHTS.copy()
LARGE_SCHEMA_WEIGHTS[[*b" \t\n\r"]], LARGE_SCHEMA_WEIGHTS[[*b"{[tfn-.b"]] = 0.05, 8


@functools.cache
def compiled_grammar(token_bytes, source):
    grammar = compile_source(source, Vocabulary(list(token_bytes)))
    return Grammar(source.encode(), zlib.compress(grammar.serialize_json().encode()))


def compiled(**spec):
    constraint = constrain(SamplingParams(structured_outputs=spec), None, EngineOptions(""))
    return compile_source(constraint.source("never"), VOCABULARY)


def walks(grammar, count, steps=1500, weights=WEIGHTS):
    """Returns the texts of the random walks that end within `steps`. None may hit a dead end."""
    rng, texts = random.Random(0), []
    for _ in range(count):
        matcher, text = Matcher(VOCABULARY, grammar), b""
        for _ in range(steps):
            ids = np.flatnonzero(matcher.allowed([END], []))
            totals = weights[ids].cumsum()
            token_id = int(ids[totals.searchsorted(rng.random() * totals[-1])])
            if matcher.rules_out(token_id):
                continue
            text += TOKENS[token_id]
            state = "finished" if token_id == END else matcher.advance(token_id)
            assert state in ("open", "finished"), text
            if state == "finished":
                texts.append(text.decode(errors="replace"))
                break
    return texts


def accepts(grammar, text):
    matcher = Matcher(VOCABULARY, grammar)
    for byte in text.encode():
        if not matcher.allowed([], [])[byte]:
            return False
        matcher.advance(byte)
    return matcher.allowed([END], [])[END]


def json_validator(schema):
    """Returns a function that validates a JSON text with the jsonschema package.

    It parses numbers as decimals, since as doubles 19.99 is not a multiple of 0.01.
    """

    def number(text):
        return float(text) if len(text) > 20 or "e" in text.lower() else Decimal(text)

    def exact(text):
        return json.loads(text, parse_float=number)

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    read = exact if "multipleOf" in json.dumps(schema) else json.loads
    validator = kind(
        read(json.dumps(schema)),
        format_checker=kind.FORMAT_CHECKER,
        registry=referencing.Registry(),  # An empty registry fetches nothing.
    )
    return lambda text: validator.is_valid(read(text))
