"""Scripted answers with reasoning, text and calls, as the official SDKs read them."""

import json
import sys
from types import SimpleNamespace

import anthropic
import openai
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from mmserve.api.errors import ApiError
from mmserve.api.json_text import to_json
from mmserve.api.protocols.anthropic_answer import MessageAnswer
from mmserve.api.protocols.responses import ResponsesBody
from mmserve.api.protocols.responses_answer import ResponseAnswer
from mmserve.grammar.parameter_types import parameter_types
from mmserve.reply_format import HERMES, XML, ReplyFormat
from mmserve.request import Delta, Prompt, Request, Token
from mmserve.sampling_params import SamplingParams
from support.server import named_events

FRONTEND = SimpleNamespace(
    model_name="m", admin=SimpleNamespace(bind_fingerprint=lambda adapter: str)
)
TYPES = parameter_types({"f": {"parameters": {"properties": {"a": {"type": "string"}}}}})
JSON_CALLS = ReplyFormat("optional", HERMES, ("f",), True, calls_are_constrained=True)
XML_CALLS = ReplyFormat("optional", XML, ("f",), True, types=TYPES)
THOUGHT = "<think>hm é</think>"
JSON_CALL = HERMES.head("f") + '{"a": "x"}' + HERMES.tail
XML_CALL = XML.head("f") + "<parameter=a>\nx\n</parameter>\n" + XML.tail
CALL = ("call", {"a": "x"})
MIXED = [("reasoning", "hm é"), ("text", "First."), CALL, ("text", "\nThen."), CALL]
# Each is a format, a text, its finish reason, and its blocks.
SCRIPTS = [
    (JSON_CALLS, f"{THOUGHT}\n\nFirst.\n{JSON_CALL}\nThen.{JSON_CALL}", "stop", MIXED),
    (XML_CALLS, f"{THOUGHT}\n\nFirst.\n{XML_CALL}\nThen.{XML_CALL}", "stop", MIXED),
    (XML_CALLS, f"{XML_CALL}\n{XML_CALL}", "stop", [CALL, CALL]),
    (JSON_CALLS, "<think>hm", "length", [("reasoning", "hm")]),
    (JSON_CALLS, "", "stop", [("text", "")]),
]
RESPONSE_EVENT, MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)


def render(protocol, form, text, reason, cuts=None, error=None):
    """Each character is a token. With `cuts` it gives the stream's text."""
    request = Request("id", Prompt([1]), SamplingParams(seed=1), 999, reply_format=form)
    if protocol == "responses":
        body = ResponsesBody(stream=bool(cuts), tools=[{"type": "function", "name": "f"}])
        answer = ResponseAnswer(request, FRONTEND, body, None)
    else:
        answer = MessageAnswer(request, FRONTEND, bool(cuts))
    edges = sorted(cut % (len(text) + 1) for cut in cuts or ())
    pieces = [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]
    deltas = [Delta("id", 0, p, [Token(0, data=c.encode()) for c in p]) for p in pieces]
    deltas[-1].finish_reason = reason
    if not cuts:
        answer.collect(0, *deltas)
        return json.loads(to_json(answer.whole()))
    events = [event for delta in deltas for event in answer.stream(0, delta)]
    return "".join([*events, *(answer.fail_stream(error) if error else answer.end_stream())])


def response_blocks(output):
    return [
        ("call", json.loads(item["arguments"]))
        if item["type"] == "function_call"
        else ({"message": "text"}.get(item["type"], item["type"]), item["content"][0]["text"])
        for item in output
    ]


def message_blocks(message):
    kinds = {"thinking": "reasoning", "text": "text", "tool_use": "call"}
    return [
        (kinds[block.type], getattr(block, "input" if block.type == "tool_use" else block.type))
        for block in message.content
    ]


def accumulated(stream):
    message, buffers = None, {}
    for event in map(MESSAGE_EVENT.validate_python, named_events(stream)):
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    return message


def reasoning_tokens(text):
    return len(THOUGHT) if THOUGHT in text else len(text) * ("<think>" in text)


some_cuts = st.lists(st.integers(0, 999), min_size=1, max_size=30)
quick = settings(max_examples=15, derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(("form", "text", "reason", "blocks"), SCRIPTS)
@quick
@given(cuts=some_cuts)
def test_a_response_streams_the_items_of_the_whole_one(form, text, reason, blocks, cuts):
    whole = render("responses", form, text, reason)
    usage = Response.model_validate(whole).usage
    assert response_blocks(whole["output"]) == blocks
    assert usage.output_tokens_details.reasoning_tokens == reasoning_tokens(text)

    events = named_events(render("responses", form, text, reason, cuts))
    assert [e["sequence_number"] for e in events] == list(range(len(events)))
    for event in events:
        RESPONSE_EVENT.validate_python(event)
    created, _, *middle, last = events
    assert (created["type"], created["response"]["output"]) == ("response.created", [])
    assert last["type"] == f"response.{whole['status']}"
    assert last["response"]["output"] == whole["output"]
    indexes = [event["output_index"] for event in middle]
    assert indexes == sorted(indexes)
    for index, item in enumerate(whole["output"]):
        added, *inner, done = (event for event in middle if event["output_index"] == index)
        assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
        assert done["item"] == item
        joined = "".join(event.get("delta", "") for event in inner)
        assert joined == (item["content"][0]["text"] if "content" in item else item["arguments"])


@pytest.mark.parametrize(("form", "text", "reason", "blocks"), SCRIPTS)
@quick
@given(cuts=some_cuts)
def test_a_message_streams_the_blocks_of_the_whole_one(form, text, reason, blocks, cuts):
    whole = Message.model_validate(render("messages", form, text, reason))
    streamed = accumulated(render("messages", form, text, reason, cuts))
    assert message_blocks(whole) == message_blocks(streamed) == blocks
    signatures = [b.signature for b in (*whole.content, *streamed.content) if b.type == "thinking"]
    assert all(signatures)
    assert (streamed.stop_reason, streamed.usage) == (whole.stop_reason, whole.usage)
    assert whole.usage.output_tokens_details.thinking_tokens == reasoning_tokens(text)


def test_a_call_that_is_cut_short_keeps_its_whole_values():
    script = JSON_CALLS, HERMES.head("f") + '{"a": "x", "b": "unfini', "length"
    whole = Message.model_validate(render("messages", *script))
    assert (whole.stop_reason, message_blocks(whole)) == ("max_tokens", [CALL])
    assert message_blocks(accumulated(render("messages", *script, cuts=[9]))) == [CALL]
    (item,) = render("responses", *script)["output"]
    assert (item["status"], item["arguments"]) == ("incomplete", '{"a": "x", "b": "unfini')


def test_a_call_that_the_model_breaks_off_is_incomplete():
    output = render("responses", XML_CALLS, f"{XML.head('f')}oops {XML_CALL}", "stop")["output"]
    assert [item["status"] for item in output] == ["incomplete", "completed", "completed"]


def test_a_number_past_a_floats_range_stays_json():
    call = HERMES.head("f") + '{"a": -1e999}' + HERMES.tail
    (block,) = render("messages", JSON_CALLS, call, "stop")["content"]
    assert json.loads(json.dumps(block["input"], allow_nan=False))["a"] < -1e308


@pytest.mark.parametrize("protocol", ["responses", "messages"])
def test_the_sdks_raise_when_a_stream_fails(protocol):
    stream = render(protocol, JSON_CALLS, "so far", None, [3], ApiError(500, "the engine died"))
    sdk = openai if protocol == "responses" else anthropic
    http = sys.modules[sdk.DefaultHttpxClient.__mro__[1].__module__]  # Its own HTTP library.
    headers = {"content-type": "text/event-stream"}
    transport = http.MockTransport(lambda _: http.Response(200, headers=headers, text=stream))
    client = sdk.Client(
        base_url="http://127.0.0.1", api_key="unused", http_client=http.Client(transport=transport)
    )
    fields = {"input": ""} if sdk is openai else {"messages": [], "max_tokens": 9}
    with pytest.raises(sdk.APIError, match="the engine died"):
        list(getattr(client, protocol).create(model="m", stream=True, **fields))
    if sdk is openai:
        failed = RESPONSE_EVENT.validate_python(named_events(stream)[-1]).response
        assert (failed.status, failed.output_text) == ("failed", "so far")
