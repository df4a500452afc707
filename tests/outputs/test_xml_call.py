"""XML calls that no grammar constrains: their types, their streaming and their faults."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmserve.grammar.parameter_types import parameter_types
from mmserve.outputs.reply import ReplyParser
from mmserve.reply_format import HERMES, XML, ReplyFormat
from mmserve.request import Delta, Prompt, Request
from mmserve.sampling_params import SamplingParams

NULL, INTEGER, STRING = {"type": "null"}, {"type": "integer"}, {"type": "string"}
HEAD = XML.head("f")


def form(schema, thinking="never"):
    types = parameter_types({"f": {"parameters": schema}, "g": {}})
    return ReplyFormat(thinking, XML, ("f", "g"), calls_follow_text=True, types=types)


AUTO = form({"properties": {"s": STRING, "n": INTEGER, "o": {"type": ["string", "null"]}}})


def parameter(name, text):
    return f"<parameter={name}>\n{text}\n</parameter>\n"


def call(**values):
    return HEAD + "".join(parameter(*item) for item in values.items()) + XML.tail


def parser_for(reply_format, **params):
    request = Request("id", Prompt([1]), SamplingParams(**params), 9, reply_format=reply_format)
    return ReplyParser(request)


def parse(reply_format, pieces, reason):
    parser, calls = parser_for(reply_format), []
    parts = [parser.feed(Delta("id", 0, piece, [])) for piece in pieces[:-1]]
    parts.append(parser.feed(Delta("id", 0, pieces[-1], [], reason)))
    for piece in (piece for part in parts for piece in part.tool_calls):
        calls += [[piece.name, ""]] if piece.id else []
        assert piece.index == len(calls) - 1
        calls[-1][1] += piece.arguments
    return "".join(part.content for part in parts), list(map(tuple, calls)), parts[-1].finish_reason


def reply(text, reply_format=AUTO, reason="stop"):
    """The content, calls and finish reason, which are the same whole and letter by letter."""
    whole = parse(reply_format, [text], reason)
    assert parse(reply_format, [*text, ""], reason) == whole
    return whole


CODE = '\n  <parameter>"é"</parameter>\n\n\t\\n <tool_call>\n<parameter=x>\n</function> \n'
NOT_JSON = ["{1: 2}", "{1}", "[(1,)]", "[b'a']", "[1j]", "[1e999,]", r"['\ud800']", "[f()]"]
NOT_JSON += ["{[]: 1}", "[1], [2]", "[" * 300]
DEFINITIONS = {"n": INTEGER, "s": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, NULL]}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING, {text: text for text in ("", "5", "null", "True", '"a"', '{"a": 1}', CODE)}),
        (INTEGER, {"5": 5, " -5 ": -5, "9" * 30: int("9" * 30), "five": "five", "": ""}),
        ({"type": "number"}, {"1.5": 1.5, "2": 2, "1e3": 1e3, "NaN": "NaN"}),
        ({"type": "boolean"}, {"true": True, "True": True, "FALSE": False, "None": None}),
        ({"type": "object"}, {'{"a": [\n1]}': {"a": [1]}, "{a}": "{a}"}),
        ({"type": "array"}, {'["</parameter>"]': ["</parameter>"]}),
        ({"type": "array"}, {" ['a', None,]": ["a", None], r"['\d']": [r"\d"], "{'a'}": "{'a'}"}),
        ({"type": ["object", "null"]}, {"{'k': True}": {"k": True}, "['a']": "['a']"}),
        ({"type": ["array", "object"]}, {text: text for text in NOT_JSON}),
        ({"type": ["array", "string"]}, {"['a']": "['a']"}),
        ({"type": ["string", "null"]}, {"None": None, "null": None, "none": "none", "5": "5"}),
        (STRING | {"nullable": True}, {"None": None, "None at all": "None at all"}),
        ({"anyOf": [STRING, INTEGER]}, {"5": 5, "05": "05", "5 ": "5 ", "1.5": "1.5", "[]": "[]"}),
        ({"oneOf": [STRING, {"type": "array"}]}, {"[1]": [1], "[1] a": "[1] a", "1": "1"}),
        ({"enum": ["1", 2, "None", None]}, {"1": "1", "2": 2, "None": "None", "null": None}),
        ({"const": "1"}, {"1": "1"}),
        ({"$ref": "#/$defs/s"}, {"1": "1"}),
        ({"allOf": [{"$ref": "#/$defs/n"}, {"description": "a count"}]}, {"1": 1}),
        ({"maxLength": 3}, {"1": "1"}),
        ({"type": "str"}, {"1": "1"}),
        ({"$ref": "#/$defs/loop"}, {"null": None}),
        (STRING | {"$ref": "elsewhere.json", "anyOf": 5, "enum": {}}, {"1": "1"}),
        ({"type": {}}, {"1": 1, "True": True, "a": "a", '"a"': '"a"', "[" * 5000: "[" * 5000}),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_value_has_the_type_of_its_schema(schema, values):
    typed = form({"properties": {"a": schema}, "$defs": DEFINITIONS})
    for text, value in values.items():
        content, [(_, arguments)], reason = reply(call(a=text), typed)
        assert (content, repr(json.loads(arguments)), reason) == (
            "",
            repr({"a": value}),
            "tool_calls",
        )


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"b": STRING}, "additionalProperties": False}, 1),
        ({"additionalProperties": STRING}, "1"),
        ({"patternProperties": {"^a": STRING}}, "1"),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"properties": {"a": STRING}}}}, "1"),
        ({"properties": {"a": {}}, "allOf": [{"properties": {"a": STRING}}]}, "1"),
    ],
)
def test_where_a_parameters_schema_is_found(schema, value):
    assert reply(call(a=1), form(schema))[1] == [("f", json.dumps({"a": value}))]


def test_reasoning_text_and_parallel_calls():
    text = f"{call(n=0)}\n</think>\n\nLet me see.\n\n{call(s=1, n=2)}\n{XML.head('g')}{XML.tail}\n"
    calls = [("f", '{"s": "1", "n": 2}'), ("g", "{}")]
    assert reply(text, replace(AUTO, thinking="open")) == ("Let me see.", calls, "tool_calls")
    assert reply(f"{call()}\nDone.") == ("\nDone.", [("f", "{}")], "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=f><parameter=s>a</parameter><parameter=n>1</parameter></function>",
        f"{HEAD}<parameter=s>\na</parameter>\n{parameter('n', 1)}{XML.tail}",
        f"{HEAD}<parameter=s>\na\n<parameter=n>\n1\n{XML.tail}",
        f"{HEAD}{parameter('s', 'a')}\n  {parameter('n', 1)}</tool_call>",
    ],
)
def test_slips_with_tags_are_forgiven(text):
    assert reply(text) == ("", [("f", '{"s": "a", "n": 1}')], "tool_calls")


@pytest.mark.parametrize("gap", ["", " ", "\n  ", "\n\n", "\r\n\t", " " * 256], ids=len)
@pytest.mark.parametrize("end", [XML.tail, "</tool_call>", ""])
def test_any_gap_may_follow_an_inline_closing_tag(gap, end):
    text = f"{HEAD}<parameter=s>a</parameter>{gap}<parameter=n>1</parameter>{gap}{end}"
    assert reply(text) == ("", [("f", '{"s": "a", "n": 1}')], "tool_calls")
    value = f"a</parameter>{gap}b</parameter>{gap}"
    assert reply(call(s=value))[1] == [("f", json.dumps({"s": value}))]


def test_a_long_python_literal_is_not_parsed():
    text = repr(["a" * 20_000])
    _, calls, _ = parse(form({"additionalProperties": {"type": "array"}}), [call(a=text)], "stop")
    assert calls == [("f", json.dumps({"a": text}))]


def test_one_block_may_hold_several_functions():
    first, calls = f"{HEAD}{parameter('n', 1)}</function>\n", [("f", '{"n": 1}'), ("g", "{}")]
    assert reply(f"{first}<function=g>\n{XML.tail}") == ("", calls, "tool_calls")
    assert reply(f"{first}<function=h>")[:2] == ("<function=h>", calls[:1])
    assert reply(f"{first}</tool_call><function=g>")[:2] == ("<function=g>", calls[:1])


@pytest.mark.parametrize("last", [parameter("n", 1), "<parameter=n>1</parameter>"])
def test_only_the_model_may_end_a_call_after_a_parameter(last):
    assert reply(HEAD + last) == ("", [("f", '{"n": 1}')], "tool_calls")
    assert reply(HEAD)[1:] == ([("f", "{")], "stop")
    for parser, reason in [
        (parser_for(AUTO), "length"),
        (parser_for(AUTO, stop=["<parameter=s"]), "stop"),
        (parser_for(AUTO, stop_token_ids=[5]), "stop"),
        (parser_for(replace(AUTO, calls_are_constrained=True)), "stop"),
    ]:
        piece = parser.feed(Delta("id", 0, HEAD + last, [], reason))
        assert piece.finish_reason == reason and "}" not in piece.tool_calls[0].arguments


THINKING = replace(AUTO, thinking="open")


def thought(text, reply_format=THINKING, reason="stop"):
    """The reasoning, followed by what `reply` returns."""
    found = set()
    for pieces in ([text], text):
        parser = parser_for(reply_format)
        deltas = [*(Delta("id", 0, piece, []) for piece in pieces), Delta("id", 0, "", [], reason)]
        found.add("".join(parser.feed(delta).reasoning_content for delta in deltas))
    (reasoning,) = found
    return reasoning, *reply(text, reply_format, reason)


def test_calls_in_reasoning_count_if_it_is_never_closed():
    one, calls = call(n=1), [("f", '{"n": 1}')]
    assert thought(one) == ("", "", calls, "tool_calls")
    assert thought(f"So.\n{one}{one}\n<b>\n{one}") == ("So.\n<b>\n", "", calls * 3, "tool_calls")
    assert thought(f"{one}\nOr", reason="length") == ("Or", "", calls, "length")
    assert thought(f"<think>\n{one}", replace(AUTO, thinking="optional"))[2] == calls
    assert thought(f"{HEAD}</function><function=g>{XML.tail}")[2] == [("f", "{}"), ("g", "{}")]
    assert thought(f"{one}\n{HEAD}oh") == (f"{HEAD}oh", "", calls, "tool_calls")
    assert thought(f"So.\n{one}\nNo.</think>\n\nHi") == (f"So.\n{one}\nNo.", "Hi", [], "stop")


@pytest.mark.parametrize(
    ("text", "reply_format"),
    [
        (f"Say {call()}", THINKING),
        (XML.head("unknown") + XML.tail, THINKING),
        (f"{HEAD}<parameter=s>\nlong te", THINKING),
        (f"{HEAD}<parameter=s\n{XML.tail}", THINKING),
        (call(), replace(THINKING, calls_are_constrained=True)),
        (call(), replace(THINKING, calls=HERMES)),
        (HERMES.head("f") + "{}" + HERMES.tail, replace(THINKING, calls=HERMES)),
    ],
)
def test_what_stays_in_unclosed_reasoning(text, reply_format):
    assert thought(text, reply_format) == (text, "", [], "stop")


def test_reasoning_streams_until_a_call_starts():
    parser, texts = parser_for(THINKING), ["a\n<tool_call>\nb\n", call(), "c", "</think>"]
    sent = [parser.feed(Delta("id", 0, text, [])).reasoning_content for text in texts]
    assert sent == [texts[0], "", "", f"{call()}c"]


@pytest.mark.parametrize(
    "text",
    [
        XML.head("unknown") + parameter("s", "a") + XML.tail,
        '<tool_call>\n{"name": "f"}\n</tool_call>',
        "<function=f>\n</function>",
        "<tool_call>\n<function=f",
    ],
)
def test_what_calls_no_tool_is_content(text):
    assert reply(f"So \n{text}") == (f"So \n{text}", [], "stop")
    assert reply(text + call()) == (text, [("f", "{}")], "tool_calls")


@pytest.mark.parametrize("fault", ["and n is 1\n", "<parameter=n\n1\n</parameter>\n"])
def test_a_call_that_goes_wrong_stays_open_and_its_rest_is_content(fault):
    text = HEAD + parameter("s", "a") + fault + XML.tail
    assert reply(text) == (fault + XML.tail, [("f", '{"s": "a"')], "stop")


def test_a_call_that_is_cut_short_is_never_valid():
    text = call(s="a", n=12)
    for end in range(len(HEAD), text.index("</function>") + len("</function>")):
        content, [(_, arguments)], reason = reply(text[:end], reason="length")
        assert (content, reason) == ("", "length")
        with pytest.raises(ValueError):
            json.loads(arguments)
    assert reply(f"{HEAD}<parameter=s>\nlong te")[1:] == ([("f", '{"s": "long te')], "stop")


@pytest.mark.parametrize("name", ["s", "o", "unknown"])
def test_strings_stream_as_they_come(name):
    parser = parser_for(AUTO)
    texts = [f"{HEAD}<parameter={name}>\nnow", ' "a"\n', "b\n</par", "t>"]
    sent = [parser.feed(Delta("id", 0, text, [])).tool_calls[0].arguments for text in texts]
    assert sent == [f'{{"{name}": "now', ' \\"a\\"', "\\nb", "\\n</part>"]


FRAGMENTS = [HEAD, HEAD, XML.tail, XML.value_end, "</parameter>", "</function>", "<tool_call>"]
FRAGMENTS += [*(f"<parameter={name}>\n" for name in "snox"), "<parameter=", "null", *'\n 1[]">']

FRAGMENTS += ["</tool_call>", "<function=g>"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*FRAGMENTS, call(n=1), "</think>"]), max_size=8).map("".join))
def test_reasoning_loses_no_text_and_gives_only_whole_calls(text):
    reasoning, _, calls, _ = thought(text)
    if "</think>" in text:
        assert reasoning == text.partition("</think>")[0]
    else:
        assert calls or reasoning == text
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.booleans(), st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.integers(2, 9))
def test_any_grouping_gives_the_same_reply(is_constrained, fragments, size):
    text = f"{HEAD}<parameter=x>\n{''.join(fragments)}"
    reply_format = replace(AUTO, calls_are_constrained=is_constrained)
    whole = reply(text, reply_format)
    groups = [text[start : start + size] for start in range(0, len(text), size)]
    assert parse(reply_format, groups, "stop") == whole
    if whole[2] == "tool_calls":
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[1])


@pytest.mark.parametrize(
    "start", ["<tool_call>\n<function=", f"{HEAD}<parameter=", f"{HEAD}<parameter=n>\n"]
)
def test_no_text_is_kept_to_be_copied_again(start):
    parser = parser_for(AUTO)
    for text in [start, *"1" * 600]:
        parser.feed(Delta("id", 0, text, []))
    assert len(parser._scanner.text) < 300
