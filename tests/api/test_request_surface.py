"""Whatever is done to a valid request, the answer is a 200 or a clear 4xx."""

import copy
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from jsonschema import Draft202012Validator

from mmserve.api.protocols.anthropic import MessagesBody
from mmserve.api.protocols.chat import ChatBody
from mmserve.api.protocols.completions import CompletionBody
from mmserve.api.protocols.responses import ResponsesBody
from mmserve.api.routes import create_app
from mmserve.api.schemas import UNSUPPORTED
from support.images import user_turn
from support.server import (
    CHAT,
    anthropic_error_of,
    error_of,
    image_part,
    named_events,
    stream_events,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 3},
        "size": {"anyOf": [{"type": "integer", "minimum": 1}, {"$ref": "#/$defs/word"}]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^a+$"}, "minItems": 1},
    },
    "required": ["name"],
    "additionalProperties": False,
    "$defs": {"word": {"enum": ["big", None]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"name": "a"}'}}
PROMPT = {
    "messages": [
        {"role": "system", "content": "be brief"},
        user_turn("look", image_part(56, 56) | {"detail": "low", "max_pixels": 4000}),
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "a cat"},
    ],
    "mm_processor_kwargs": {"size": {"shortest_edge": 3136, "longest_edge": 9000}},
    "chat_template_kwargs": {"enable_thinking": False},
}
SAMPLING = {"n": 2, "seed": 1, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1}
SAMPLING |= {"stop": ["ab"], "stop_token_ids": [7], "logit_bias": {"5": 2}, "min_tokens": 1}
SAMPLING |= {"presence_penalty": 1, "repetition_penalty": 1.1, "cache_salt": "salt"}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "include_tokens": True}}
JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
HI = {"messages": [user_turn("hi")]}
IMAGE_URL = image_part(56, 56)["image_url"]["url"]
RESPONSE = {
    "instructions": "be brief",
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE_URL}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "wait"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "text", "text": "a"}]},
    ],
    "tools": [{"type": "function", "name": "f"}],
    "tool_choice": {"type": "function", "name": "f"},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}},
    "reasoning": {"effort": "low"},
}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "data": IMAGE_URL.split(",")[1]}}
DOCUMENT = {"type": "document", "title": "a", "source": {"type": "content", "content": "b"}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"name": "a"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE_BLOCK], "is_error": True}
MESSAGE = {
    "system": [{"type": "text", "text": "be brief"}],
    "messages": [
        {"role": "user", "content": [DOCUMENT]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, USE]},
        {"role": "user", "content": [RESULT]},
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low"},
}
SCORING = {"prompt_logprobs": 1, "return_token_ids": True}
VALID = [
    ("/v1/responses", RESPONSE),
    ("/v1/responses", RESPONSE | {"stream": True}),
    ("/v1/responses/input_tokens", RESPONSE),
    ("/v1/messages", MESSAGE),
    ("/v1/messages", MESSAGE | {"stream": True}),
    ("/v1/messages/count_tokens", MESSAGE),
    (CHAT, HI | SCORING | {"continue_token_ids": [5, 6], "guided_choice": ["a"]}),
    ("/v1/completions", SCORING | STREAM | {"prompt": ["hi", [5]], "echo": True, "logprobs": 1}),
    (CHAT, PROMPT | STREAM),
    (CHAT, HI | SAMPLING | {"logprobs": True, "top_logprobs": 2}),
    (CHAT, HI | {"response_format": JSON_SCHEMA}),
    (CHAT, HI | STREAM | {"tools": TOOLS, "tool_choice": "required"}),
    (CHAT, HI | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}),
    ("/v1/completions", SAMPLING | STREAM | {"prompt": ["hi", [5, 6]], "logprobs": 1}),
    ("/v1/completions", {"prompt": "hi", "structured_outputs": {"regex": "a[bc]+"}}),
    ("/v1/completions", {"prompt": "hi", "structured_outputs": {"choice": ["a", "b"]}}),
    ("/v1/completions", {"prompt": "hi", "structured_outputs": {"grammar": 'root ::= "a"+'}}),
    ("/tokenize", PROMPT | {"tools": TOOLS}),
    ("/tokenize", {"prompt": "hi", "add_special_tokens": False}),
    ("/detokenize", {"tokens": [5, 6]}),
]
# A fixed list, with no web URL in it: the server must never be sent anywhere.
VALUES = [None, True, False, 0, 1, -1, 3, 100, 2**31, 2**63, -(2**70), 10**400, 0.5, 1e-320, 1e308]
VALUES += [float("nan"), "", " ", "a", "0", "\0", "\ud800", "é😀", "²", "(", "#", "x" * 3000]
VALUES += ["<|image_pad|>", "{{ x }}", "data:,", "auto", "user", "tool", "text", "image", "object"]
VALUES += [[], {}, [[]], [None], [""], [0], [{}], {"": ""}, {"type": None}, {"$ref": "#"}, SCHEMA]
BODIES = ChatBody, CompletionBody, ResponsesBody, MessagesBody
NAMES = sorted({*(name for body in BODIES for name in body.model_fields), *list(UNSUPPORTED)[:5]})


def places(value):
    """Every (container, key) in a JSON value."""
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(rng):
    path, body = rng.choice(VALID)
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 2, 3])):
        container, key = rng.choice([*places(body), (body, rng.choice(NAMES))])
        action = rng.random()
        if action < 0.15:
            container, key = body, rng.choice(NAMES)
        if action > 0.85 and (container is not body or key in body):
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice(VALUES))
    # The smaller of the two limits holds, so this keeps every answer short.
    is_taken = "max_completion_tokens" in body or "responses" in path
    name = "max_tokens" if is_taken else "max_completion_tokens"
    return path, body | {name: 3}


def status_of(server, path, body):
    response = server.http.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), (path, body, response.text)
    if response.status_code != 200:
        read_error = anthropic_error_of if path.startswith("/v1/messages") else error_of
        assert read_error(response, response.status_code)["message"]
    elif response.headers["content-type"] != "application/json":
        events = (stream_events if "completions" in path else named_events)(response.text)
        assert not any("error" in event for event in events), (path, body)
    else:
        json.loads(response.text, parse_constant=pytest.fail)
    return response.status_code


@pytest.mark.parametrize("seed", range(3))
def test_no_500_and_no_hang(server, seed):
    assert {status_of(server, path, body | {"max_tokens": 3}) for path, body in VALID} == {200}
    rng = random.Random(seed)
    requests = [mutated(rng) for _ in range(400)]
    with ThreadPoolExecutor(8) as pool:
        statuses = Counter(pool.map(lambda request: status_of(server, *request), requests))
    assert min(statuses[200], statuses[400]) > 40, statuses


def test_openapi_lists_every_route_with_an_example_that_works(server):
    document = server.http.get("/openapi.json").json()
    served = {route.path_format for route in create_app(mock.Mock()).routes}
    assert served - document["paths"].keys() == {"/", "/playground/{name}", "/openapi.json"}
    bodies = {p: one.get("post", {}).get("requestBody") for p, one in document["paths"].items()}
    assert {path for path, body in bodies.items() if body} == {path for path, _ in VALID}
    for path, valid in VALID:
        content = bodies[path]["content"]["application/json"]
        schema = content["schema"] | {"components": document["components"]}
        validator = Draft202012Validator(schema)
        validator.validate(valid)
        validator.validate(content["example"])
        assert not validator.is_valid(valid | {"model": 5})
        if "messages" in valid:
            assert not validator.is_valid(valid | {"messages": [{"role": "nobody"}]})
        assert status_of(server, path, content["example"] | {"seed": 0}) == 200
