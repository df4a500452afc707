import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmserve.outputs.reply import ReplyParser
from mmserve.reply_format import HERMES, LLAMA, ReplyFormat
from mmserve.request import Delta, Prompt, Request
from mmserve.sampling_params import SamplingParams

AUTO = ReplyFormat("optional", HERMES, ("f", "f2"), calls_follow_text=True)
CONSTRAINED = replace(AUTO, calls_are_constrained=True)
LLAMA_AUTO = ReplyFormat("never", LLAMA, ("f", "f2"))
LLAMA_CONSTRAINED = replace(LLAMA_AUTO, calls_are_constrained=True)
ARGUMENTS = json.dumps({"a": {"b": '}"</tool_call>\\'}})
CALL = HERMES.head("f") + ARGUMENTS + HERMES.tail
LLAMA_CALL = LLAMA.head("f2") + ARGUMENTS + LLAMA.tail


def pieces(reply_format, texts, reason="stop", seed=1, index=0, prompt=(1,)):
    request = Request("id", Prompt(list(prompt)), SamplingParams(seed=seed), 9)
    parser = ReplyParser(replace(request, reply_format=reply_format))
    reasons = [None] * (len(texts) - 1) + [reason]
    return [parser.feed(Delta("id", index, t, [], r)) for t, r in zip(texts, reasons, strict=True)]


def reply(reply_format, *texts, **options):
    parts, calls = pieces(reply_format, texts, **options), []
    for call in (call for part in parts for call in part.tool_calls):
        if call.id:
            calls.append((call.name, ""))
        assert (call.index, bool(call.id)) == (len(calls) - 1, bool(call.name))
        calls[-1] = calls[-1][0], calls[-1][1] + call.arguments
    assert not any(part.finish_reason for part in parts[:-1])
    reasoning = "".join(part.reasoning_content for part in parts)
    return reasoning, "".join(part.content for part in parts), calls, parts[-1].finish_reason


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        ("optional", "<think>hm</think>\n\n yes</think>", "hm", " yes</think>"),
        ("optional", " no <think>hm</think>", "", " no <think>hm</think>"),
        ("optional", "<thin", "", "<thin"),
        ("open", "hm</think>yes", "hm", "yes"),
        ("open", "hm</thi", "hm</thi", ""),
        ("never", "<think>hm</think>", "", "<think>hm</think>"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert reply(ReplyFormat(thinking), *text) == (reasoning, content, [], "stop")


@pytest.mark.parametrize("form", [AUTO, CONSTRAINED])
def test_hermes_calls(form):
    text = f"<think>{CALL}</think>\n\nLet me see.\n{CALL}\n{CALL}\n"
    assert reply(form, *text) == (CALL, "Let me see.", [("f", ARGUMENTS)] * 2, "tool_calls")
    assert reply(form, CALL, reason="length")[3] == "length"


@pytest.mark.parametrize("form", [LLAMA_AUTO, LLAMA_CONSTRAINED])
def test_llama_calls(form):
    text = f"{LLAMA_CALL}; {LLAMA_CALL}"
    assert reply(form, *text) == ("", "", [("f2", ARGUMENTS)] * 2, "tool_calls")
    for content in (f"Say {LLAMA_CALL}", '{"name": "f", "age": 3}'):
        assert reply(form, *content) == ("", content, [], "stop")


def test_loose_calls_are_understood():
    text = '<tool_call>{ "arguments":{"a":1},"name":"f" }</tool_call><tool_call>\n{"name": "f2"}'
    assert reply(AUTO, text) == ("", "", [("f", '{"a": 1}'), ("f2", "{}")], "tool_calls")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "unknown", "arguments": {}}',
        '{"name": "f", "arguments": {"a": }}',
        '{"name": "f", "arguments": [1]}',
        '{"name": ["f"], "arguments": {}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": 1}',
        "f(1)",
    ],
)
def test_a_malformed_call_is_content(body):
    text = f"So \n<tool_call>\n{body}\n</tool_call>"
    assert reply(AUTO, *text, " ") == ("", f"{text} ", [], "stop")
    assert reply(AUTO, text, CALL) == ("", text, [("f", ARGUMENTS)], "tool_calls")


def test_sure_arguments_and_plain_text_are_not_held_back():
    first, second = pieces(CONSTRAINED, [HERMES.head("f") + '{"a"', ": 1"])
    assert [first.tool_calls[0].arguments, second.tool_calls[0].arguments] == ['{"a"', ": 1"]
    assert second.finish_reason == "stop"  # a stop string cut the call short
    assert [piece.content for piece in pieces(AUTO, ["a <b", " c", ""])] == ["a <b", " c", ""]


def test_call_ids_follow_from_the_request():
    def ids(**options):
        return [call.id for call in pieces(AUTO, [CALL + CALL], **options)[0].tool_calls]

    assert ids() == ids()
    assert len({*ids(), *ids(seed=2), *ids(index=1), *ids(prompt=(1, 2))}) == 8


FRAGMENTS = [CALL, LLAMA_CALL, HERMES.head("f"), LLAMA.head("f"), HERMES.tail, *'{}"\\ \n;<a']
FRAGMENTS += ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [AUTO, CONSTRAINED, LLAMA_AUTO, LLAMA_CONSTRAINED, replace(AUTO, thinking="open")]
    ),
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.lists(st.integers(0, 200), max_size=12).map(sorted),
)
def test_any_grouping_gives_the_same_reply(form, text, cuts):
    whole = reply(form, text)
    groups = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert reply(form, *groups) == reply(form, *text, "") == whole
    if not whole[2] and "<think>" not in text and form.thinking != "open":
        assert whole[1] == text


@pytest.mark.parametrize("form", [AUTO, CONSTRAINED, LLAMA_AUTO, replace(AUTO, thinking="open")])
@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", "word "),
        ("", " "),
        ("", "<tool_call>"),
        ("", CALL),
        (HERMES.head("f") + '{"a": "', "x"),
        (LLAMA.head("f"), "{"),
        ('<tool_call>\n{"name": "', "x"),
    ],
)
def test_no_text_is_kept_to_be_copied_again(form, start, unit):
    request = Request("id", Prompt([1]), SamplingParams(seed=1), 9, reply_format=form)
    parser = ReplyParser(request)
    for text in [start, *[unit] * 600, "a", "b"]:
        parser.feed(Delta("id", 0, text, [], None))
    assert len(parser._scanner.text) < 300


def test_the_prompt_is_read_once_and_only_for_a_call():
    class Tokens:
        reads = 0

        def __iter__(self):
            self.reads += 1
            return iter([1])

    tokens = Tokens()
    parser = ReplyParser(Request("id", Prompt(tokens), SamplingParams(), 9, reply_format=AUTO))
    parser.feed(Delta("id", 0, "words", [], None))
    assert tokens.reads == 0
    assert len(parser.feed(Delta("id", 0, CALL * 3, [], "stop")).tool_calls) == 3
    assert tokens.reads == 1
