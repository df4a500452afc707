"""One conversation through chat, responses and messages, with the official SDKs."""

import base64
import json
from typing import Literal

import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import Response

from support.images import encoded, photo
from support.media import lossless_video, media_url, pan, pdf_bytes

SYSTEM, QUESTION, RESULT = "be brief", "what is in the corner", "a cat"
SCHEMA = {
    "type": "object",
    "properties": {"corner": {"enum": ["left", "right"]}},
    "required": ["corner"],
    "additionalProperties": False,
}
ZOOM = {"name": "zoom", "description": "Look closer."}
PICTURE, CROP = (
    base64.b64encode(encoded(photo(name, (84, 56)))).decode() for name in ("cat", "coffee")
)
SAMPLING = {"seed": 3, "temperature": 1}


def url(data):
    return f"data:image/png;base64,{data}"


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def through_chat(server, stream):
    def ask(messages, **fields):
        fields |= {"model": server.model, "messages": messages, **SAMPLING}
        fields["tools"] = [
            {"type": "function", "function": ZOOM | {"parameters": SCHEMA, "strict": True}}
        ]
        if not stream:
            return server.openai.chat.completions.create(**fields)
        state = ChatCompletionStreamState()
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in server.openai.chat.completions.create(**fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def content(text, data):
        return [
            {"type": "image_url", "image_url": {"url": url(data)}},
            {"type": "text", "text": text},
        ]

    messages = [{"role": "system", "content": SYSTEM}]
    messages += [{"role": "user", "content": content(QUESTION, PICTURE)}]
    first = ask(messages, tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    (call,) = first.choices[0].message.tool_calls
    function = {"name": call.function.name, "arguments": call.function.arguments}
    calls = [{"id": call.id, "type": "function", "function": function}]
    messages += [{"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": call.id, "content": content(RESULT, CROP)}]
    second = ask(messages, tool_choice="none", max_tokens=24)
    counts = [(one.usage.prompt_tokens, one.usage.completion_tokens) for one in (first, second)]
    text = second.choices[0].message.content
    return call.id, json.loads(function["arguments"]), text, counts, second.system_fingerprint


def through_responses(server, stream, stored=False):
    def ask(items, **fields):
        fields |= {"model": server.model, "instructions": SYSTEM, "input": items}
        fields["tools"] = [{"type": "function", **ZOOM, "parameters": SCHEMA, "strict": True}]
        if not stream:
            raw = server.openai.responses.with_raw_response.create(**fields, extra_body=SAMPLING)
            return Response.model_validate_json(raw.text)
        with server.openai.responses.stream(**fields, extra_body=SAMPLING) as events:
            *earlier, last = events
        deltas = [e.delta for e in earlier if e.type == "response.output_text.delta"]
        assert "".join(deltas) == last.response.output_text
        return last.response

    def content(text, data):
        return [
            {"type": "input_image", "image_url": url(data)},
            {"type": "input_text", "text": text},
        ]

    items = [{"role": "user", "content": content(QUESTION, PICTURE)}]
    first = ask(items, tool_choice="required", parallel_tool_calls=False, max_output_tokens=200)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = content(RESULT, CROP)
    fields = {"tool_choice": "none", "max_output_tokens": 24}
    if stored == "previous":
        second = ask([result], previous_response_id=first.id, **fields)
    else:
        reference = {"type": "item_reference", "id": call.id}
        second = ask([*items, reference if stored else call, result], **fields)
    assert (first.status, second.status) == ("completed", "incomplete")
    assert second.incomplete_details.reason == "max_output_tokens"
    counts = [(one.usage.input_tokens, one.usage.output_tokens) for one in (first, second)]
    arguments = json.loads(call.arguments)
    return call.call_id, arguments, second.output_text, counts, second.system_fingerprint


def through_messages(server, stream):
    def ask(messages, max_tokens, **fields):
        fields |= {"model": server.model, "system": SYSTEM, "messages": messages}
        fields["tools"] = [ZOOM | {"input_schema": SCHEMA, "strict": True}]
        counted = server.anthropic.messages.count_tokens(**fields).input_tokens
        fields |= {"max_tokens": max_tokens, "extra_body": SAMPLING}
        if stream:
            with server.anthropic.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = server.anthropic.messages.create(**fields)
        assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
        return message, (counted, message.usage.output_tokens)

    def content(text, data):
        return [image_block(data), {"type": "text", "text": text}]

    messages = [{"role": "user", "content": content(QUESTION, PICTURE)}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first, first_counts = ask(messages, 200, tool_choice=choice)
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": content(RESULT, CROP)}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    second, second_counts = ask(messages, 24, tool_choice={"type": "none"})
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "max_tokens")
    (text,) = second.content
    counts = [first_counts, second_counts]
    return call.id, call.input, text.text, counts, second.system_fingerprint


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_and_a_tool_call_give_the_same_text(server, stream):
    expected = through_chat(server, stream=False)
    _, arguments, text, _, fingerprint = expected
    assert arguments["corner"] in ("left", "right") and len(text) > 20
    assert fingerprint == server.http.get("/version").json()["system_fingerprint"]
    assert through_chat(server, stream) == expected
    assert through_messages(server, stream) == expected
    for stored in False, "previous", "reference":
        assert through_responses(server, stream, stored) == expected


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_asleep: bool


def test_structured_output_is_parsed_by_both_sdks(server):
    fields = {"model": server.model, "extra_body": SAMPLING}
    messages = [{"role": "user", "content": "which pet"}]
    chat = server.openai.chat.completions.parse(**fields, messages=messages, response_format=Pet)
    response = server.openai.responses.parse(**fields, input="which pet", text_format=Pet)
    message = server.anthropic.messages.parse(
        **fields, messages=messages, max_tokens=400, output_format=Pet
    )
    assert isinstance(response.output_parsed, Pet)
    assert response.output_parsed == message.parsed_output == chat.choices[0].message.parsed
    assert response.output_text == message.content[0].text == chat.choices[0].message.content
    assert message.stop_reason == "end_turn"


def texts(server, chat, responses, messages=None, **extra):
    """The answers to one user turn, which each protocol spells in its own way."""
    fields = {"model": server.model, "extra_body": SAMPLING | extra}

    def turn(content):
        return [{"role": "user", "content": content}]

    completion = server.openai.chat.completions.create(**fields, messages=turn(chat), max_tokens=12)
    response = server.openai.responses.create(**fields, input=turn(responses), max_output_tokens=12)
    counted = server.openai.responses.input_tokens.count(**fields, input=turn(responses))
    assert counted.input_tokens == response.usage.input_tokens == completion.usage.prompt_tokens
    answers = [completion.choices[0].message.content, response.output_text]
    if messages:
        message = server.anthropic.messages.create(**fields, messages=turn(messages), max_tokens=12)
        answers.append(message.content[0].text)
    return answers


def test_files_give_the_same_text(server, image_host):
    image_host.image, link = pdf_bytes(), image_host.url + "/cat"
    data, small = media_url(image_host.image, "pdf"), {"mm_processor_kwargs": {"max_pixels": 9000}}
    encoded_pdf = {"type": "base64", "media_type": "application/pdf", "data": data.split(",")[1]}
    chat = [{"type": "file", "file": {"file_data": data}}]
    answers = []
    for file, source in [
        ({"filename": "a.pdf", "file_data": data}, encoded_pdf),
        ({"file_url": link}, {"type": "url", "url": link}),
    ]:
        document = {"type": "document", "source": source}
        answers += texts(server, chat, [{"type": "input_file", **file}], [document], **small)
    assert len(set(answers)) == 1

    video = media_url(lossless_video(pan(4), fps=2))
    chat = [{"type": "video_url", "video_url": {"url": video}}]
    (answer,) = set(texts(server, chat, [{"type": "input_video", "video_url": video}]))
    assert answer != answers[0]


def test_a_text_document_reaches_the_model_with_its_title(server):
    def parts(kind):
        return [{"type": kind, "text": text} for text in ("Rivers\n", "The Nile is long.\n")]

    source = {"type": "text", "media_type": "text/plain", "data": "The Nile is long."}
    document = {"type": "document", "title": "Rivers", "source": source}
    assert len(set(texts(server, parts("text"), parts("input_text"), [document]))) == 1
