"""Whatever the grammar of XML calls allows, the parser turns into arguments that are valid."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from mmserve.config import EngineOptions
from mmserve.grammar.compiler_process import compile_source
from mmserve.grammar.constraint import constrain
from mmserve.grammar.matcher import Matcher, Vocabulary
from mmserve.inputs.tools import choose_tools, parse_functions
from mmserve.outputs.reply import ReplyParser
from mmserve.reply_format import XML
from mmserve.request import Delta, Prompt, Request
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams
from support.grammars import json_validator
from support.random_schemas import random_schema

SAMPLES = Path(__file__).parents[3] / "shared" / "schema-samples" / "schemas.jsonl"
NULL, INTEGER, STRING = {"type": "null"}, {"type": "integer"}, {"type": "string"}
# Walks favour the tokens that end a value early, or make a string look like another type.
TRAPS = [XML.value_end, "</parameter>", "\n<parameter=a>\n", "\n</", "parameter>", ">\n", "é"]
TRAPS += [
    "null",
    "None",
    "true",
    "False",
    "5",
    "-1",
    "2.5",
    "[]",
    "[1]",
    "{}",
    '"a"',
    '"\\',
    *'\n<"]}ab',
]
TOKENS = [bytes([byte]) for byte in range(256)] + [b""] + [trap.encode() for trap in TRAPS]
END, VOCABULARY = 256, Vocabulary(TOKENS)
WEIGHTS = np.array(
    [0.05 if byte in b" \t\r" else 1 for byte in range(256)] + [30.0] * (1 + len(TRAPS))
)
WEIGHTS[END + 1] = 400


class Calls:
    """The grammar and the parser of a request with one tool, `f`."""

    def __init__(self, schema, strict=True, choice="required", thinking="never"):
        tool = {"function": {"name": "f", "parameters": schema, "strict": strict}}
        tools = choose_tools(parse_functions([tool]), choice, False, XML)
        constraint = constrain(SamplingParams(), tools, EngineOptions(""))
        self.grammar = compile_source(constraint.source(thinking), VOCABULARY)
        self.reply_format = constraint.reply_format(thinking)

    def arguments(self, pieces):
        request = Request("id", Prompt([1]), SamplingParams(), 9, reply_format=self.reply_format)
        parser = ReplyParser(request)
        parts = [parser.feed(Delta("id", 0, piece, [])) for piece in pieces]
        parts.append(parser.feed(Delta("id", 0, "", [], "stop")))
        calls = [call for part in parts for call in part.tool_calls]
        assert parts[-1].finish_reason == "tool_calls", pieces
        assert not any(part.content for part in parts) and not calls[-1].index, pieces
        return "".join(call.arguments for call in calls)

    def allows(self, text):
        matcher = Matcher(VOCABULARY, self.grammar)
        is_prefix = all(matcher.allowed([], [])[b] and matcher.advance(b) for b in text.encode())
        return bool(is_prefix and matcher.allowed([END], [])[END])

    def walk(self, rng):
        matcher, text = Matcher(VOCABULARY, self.grammar), b""
        for _ in range(600):
            ids = np.flatnonzero(matcher.allowed([END], []))
            totals = WEIGHTS[ids].cumsum()
            token_id = int(ids[totals.searchsorted(rng.random() * totals[-1])])
            if not matcher.rules_out(token_id):
                text += TOKENS[token_id]
                if (state := matcher.advance(token_id)) == "finished":
                    return text.decode(errors="replace")
                assert state == "open", text
        return None


def check_walks(schema, count):
    """Returns the calls, and how many walks were validated."""
    calls, is_valid, rng = Calls(schema), json_validator(schema), random.Random(0)
    texts = list(filter(None, (calls.walk(rng) for _ in range(count))))
    for text in texts:
        arguments = calls.arguments([text])
        assert is_valid(arguments), (schema, text, arguments)
        assert calls.arguments(text) == arguments
    return calls, len(texts)


def call(**values):
    parameters = (f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in values.items())
    return XML.head("f") + "".join(parameters) + XML.tail


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def either(*options):
    return {"anyOf": list(options)}


CODE = '<a>\n  "\\n" </parameter>\n\n<b>\n'
HTML = "<p>\n\n</p></b>\n1 << 2"
# Each schema has texts that it must allow, with their values, and texts that it must not.
VALUES = [
    (STRING, {text: text for text in ("", "5", "null", '"a"', CODE)}, ["a\n</parameter>b"]),
    (STRING | {"maxLength": 3}, {"": "", "abc": "abc", "é\n": "é\n"}, ["abcd"]),
    (STRING | {"minLength": 1, "maxLength": 60}, {HTML: HTML, "\n": "\n"}, ["", "a" * 61]),
    (STRING | {"minLength": 3}, {"a\nb\n<c": "a\nb\n<c", "<a>\n": "<a>\n"}, ["ab"]),
    (STRING | {"minLength": 4, "maxLength": 80}, {HTML: HTML}, ["abc", "a" * 81]),
    (STRING | {"minLength": 5, "maxLength": 8}, {"a\nbcd": "a\nbcd"}, ["abcde\n<ab"]),
    (STRING | {"minLength": 21, "maxLength": 23}, {"a" * 23: "a" * 23}, ["a" * 20, "a" * 24]),
    (either(STRING | {"maxLength": 2}, record(b=STRING)), {"a<": "a<", '"\\n"': "\n"}, ["abc"]),
    (STRING | {"pattern": r'^[^x]+"\\$'}, {'a\nb"\\': 'a\nb"\\', '<"\\': '<"\\'}, ['x"\\']),
    (STRING | {"pattern": "^a\n"}, {"a\n<b": "a\n<b"}, ["ab"]),
    (STRING | {"pattern": "^\n<$"}, {'"\\n<"': "\n<"}, ["\n<"]),
    (STRING | {"format": "date"}, {"2024-02-29": "2024-02-29"}, ["2023-02-29", '"2024-02-29"']),
    (STRING | {"not": {"const": "a"}}, {"ab": "ab"}, ["a"]),
    (INTEGER | {"minimum": 3}, {"3": 3}, ["2", "3.5", "three", " 3"]),
    ({"type": "number", "multipleOf": 0.25}, {"1.75": 1.75}, ["1.7"]),
    ({"type": "boolean"}, {"true": True, "True": True, "False": False}, ["1", "None"]),
    ({"enum": ["1", 2, "None", None]}, {"1": "1", "2": 2, "None": "None", "null": None}, ["3"]),
    ({"const": "a\n</parameter>"}, {'"a\\n</parameter>"': "a\n</parameter>"}, ["a"]),
    (STRING | {"nullable": True}, {"None": None, "nulls": "nulls", '"a"': '"a"'}, []),
    (either(STRING | {"maxLength": 4}, NULL), {"null": None, "n": "n"}, ["nulls"]),
    ({"type": ["string", "integer"]}, {"5": 5, "5.5": "5.5", "5 a": "5 a"}, []),
    (either(STRING, INTEGER | {"minimum": 9}), {"9": 9, "a5": "a5", '"5"': "5"}, ["5"]),
    (either(STRING, {"type": "array", "items": STRING}), {'["a"]': ["a"], "5": "5"}, ["[1]"]),
    (
        either(STRING | {"format": "date"}, INTEGER | {"minimum": 0}),
        {'"2024-02-29"': "2024-02-29"},
        ["-1"],
    ),
    (either(STRING, {"const": True}), {"True": True, '"false"': "false"}, ["false"]),
    (record(b=STRING), {'{"b": "\\n</parameter>"}': {"b": "\n</parameter>"}}, ["{}"]),
    (either({"$ref": "#"}, NULL), {'{"a": null}': {"a": None}}, ["{}"]),
    ({}, {"[1]": [1], "[1": "[1", "False": False}, []),
]


@pytest.mark.parametrize(("schema", "allowed", "refused"), VALUES, ids=lambda v: ascii(v)[:60])
def test_values(schema, allowed, refused):
    calls, num_validated = check_walks(record(a=schema), 12)
    assert num_validated
    for text, value in allowed.items():
        assert calls.allows(call(a=text)), text
        assert calls.arguments(call(a=text)) == json.dumps({"a": value}, ensure_ascii=False)
    assert not any(calls.allows(call(a=text)) for text in refused)


ABC = {"properties": dict.fromkeys("abc", INTEGER)}
BY_KIND = either(record(k={"const": "s"}, a=STRING), record(k={"const": "i"}, a=INTEGER))


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"properties": {}}, [{}], [{"a": 1}]),
        (ABC | {"required": ["b"]}, [{"b": 1}, {"a": 1, "b": 1}], [{}, {"b": 1, "d": 1}]),
        (ABC | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}], [{"a": 1}]),
        (ABC | {"additionalProperties": STRING}, [{"a": 1, "ab": "1"}], [{"a": "x"}]),
        (ABC | {"dependentRequired": {"a": ["c"]}}, [{"a": 1, "c": 1}], [{"a": 1}]),
        ({"patternProperties": {"^a": INTEGER, "^b": STRING}}, [{"a1": 1, "b": "x"}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}, "minProperties": 1}, [{"a": 1}], [{}, {"ab": 1}]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1}], [{"c": 1}]),
        (BY_KIND, [{"k": "s", "a": "x"}, {"k": "i", "a": 5}], [{"k": "s", "a": 5}]),
        ({"enum": [{"a": "1"}, {"b": 1}]}, [{"a": "1"}, {"b": 1}], [{}]),
        (record(**{"a> é": INTEGER}), [{"a> é": 1}], [{}]),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_which_parameters_are_given(schema, allowed, refused):
    calls, num_validated = check_walks(schema, 12)
    assert num_validated
    for arguments in allowed:
        assert calls.allows(call(**arguments)), arguments
        assert json.loads(calls.arguments(call(**arguments))) == arguments
    assert not any(calls.allows(call(**arguments)) for arguments in refused)


@pytest.mark.parametrize("as_parameter", [True, False])
def test_random_schemas_are_enforced_or_refused(as_parameter):
    num_validated = 0
    for seed in range(60):
        schema = random_schema(random.Random(seed), depth=2)
        if as_parameter:
            schema = {"$defs": schema.pop("$defs")} | record(a=schema)
        try:
            num_validated += check_walks(schema | {"type": "object"}, 4)[1]
        except RequestError as error:
            assert re.search(r"the tool 'f' (has .* at #|is too complex)", str(error))
    assert num_validated > 120


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample of JSONSchemaBench is absent")
def test_real_schemas():
    schemas = [json.loads(line)["schema"] for line in SAMPLES.open()]
    objects = [schema for schema in schemas if schema.get("type") == "object"]
    assert sum(check_walks(schema, 1)[1] for schema in objects[::16]) > 5


def test_a_name_that_cannot_be_written():
    schema = record(**{"a\nb": INTEGER})
    with pytest.raises(RequestError, match="the tool 'f' needs a parameter whose name"):
        Calls(schema)
    assert Calls(schema, strict=False).allows(call(c=1))


def test_a_tool_that_is_not_strict_takes_any_arguments_and_keeps_its_types():
    calls = Calls(record(a=STRING, b=INTEGER, c={"type": "array"}), strict=False, choice="auto")
    text = call(c="[1", b="x", a=5, d=5)
    assert calls.allows(f"Well.\n\n{text}") and not calls.allows(text + text)
    assert json.loads(calls.arguments(text)) == {"c": "[1", "b": "x", "a": "5", "d": 5}


def test_calls_are_enforced_after_the_reasoning():
    calls, thought = Calls(record(a=INTEGER), thinking="open"), f"{call(a='x')}\n</think>\n\n"
    assert calls.allows(thought + call(a=1)) and not calls.allows(thought + call(a="x"))
    assert calls.arguments(thought + call(a=1)) == '{"a": 1}'


@pytest.mark.parametrize("thinking", ["open", "optional"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_unclosed_reasoning_counts_only_if_the_grammar_checked_it(thinking, choice):
    calls = Calls(record(a=INTEGER), choice=choice, thinking=thinking)
    start = "<think>" * (thinking == "optional") + "So "
    assert not calls.allows(start + call(a="x"))

    def count(text, reason, **params):
        request = Request(
            "id", Prompt([1]), SamplingParams(**params), 9, reply_format=calls.reply_format
        )
        return len(ReplyParser(request).feed(Delta("id", 0, text, [], reason)).tool_calls)

    assert count(start + call(a=1), "stop") == calls.allows(start + call(a=1))
    assert not count(start + call(a="x"), "length")
    assert not count(start + call(a="x"), "stop", stop=["Wait"])


def test_a_string_that_looks_like_a_slip_is_kept():
    calls = Calls(record(a=STRING))
    for text in ("a</parameter> <parameter=b>", "a</parameter>\n</tool_call>", "['a']"):
        assert calls.allows(call(a=text))
        assert json.loads(calls.arguments(call(a=text))) == {"a": text}
