"""Structured output and tools, through OpenAI's SDK and under speculation."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import psutil
import pydantic
import pytest

from support.heads import write_random_head
from support.images import user_turn
from support.server import CHAT, error_of, image_part, running_server, stream_events

QUESTION = {"model": "org/tiny", "messages": [user_turn(image_part(56, 56), "what is it")]}
SEEDED = QUESTION | {"seed": 1, "temperature": 1, "max_tokens": 400}
FLOAT = {"type": "object", "properties": {"price": {"type": "float"}}}


# Every value is bounded, so that even a model of random weights comes to the end.
class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_asleep: bool


class Zoom(pydantic.BaseModel):
    corner: Literal["left", "right"]


TOOLS = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Zoom)]
ASK_FOR_PET = SEEDED | {"response_format": Pet}
ASK_FOR_CALL = SEEDED | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}


def essence(completion):
    (choice,) = completion.choices
    calls = [(c.id, c.function.parsed_arguments) for c in choice.message.tool_calls or ()]
    return choice.finish_reason, choice.message.parsed, calls


@pytest.mark.parametrize("fields", [ASK_FOR_PET, ASK_FOR_CALL], ids=["schema", "tool"])
def test_sdk_parses_the_same_sync_and_async_whole_and_streamed(server, fields):
    async def ask_async():
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        options = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
        async with openai.AsyncOpenAI(**options, http_client=http_client) as client:
            parsed = await client.chat.completions.parse(**fields)
            async with client.chat.completions.stream(**fields) as stream:
                return parsed, await stream.get_final_completion()

    whole = server.openai.chat.completions.parse(**fields)
    with server.openai.chat.completions.stream(**fields) as stream:
        kinds = {event.type for event in stream}
        streamed = stream.get_final_completion()
    assert [essence(other) for other in (streamed, *asyncio.run(ask_async()))] == [
        essence(whole)
    ] * 3

    reason, parsed, calls = essence(whole)
    if fields is ASK_FOR_PET:
        assert (reason, type(parsed), calls) == ("stop", Pet, [])
        assert "content.done" in kinds
    else:
        ((_, arguments),) = calls
        assert isinstance(arguments, Pet | Zoom)
        assert (reason, whole.choices[0].message.content) == ("tool_calls", None)
        assert "tool_calls.function.arguments.done" in kinds


def test_streamed_parallel_calls_join_to_the_whole_ones(server, force):
    # Calls are parted by a newline, so this bias makes the model go on calling.
    body = SEEDED | {"tools": TOOLS, "tool_choice": "required", "n": 2, "logit_bias": force("Ċ")}
    whole = server.http.post(CHAT, json=body).json()
    body |= {"stream": True, "stream_options": {"include_tokens": True}}
    chunks = [e["choices"][0] for e in stream_events(server.http.post(CHAT, json=body).text)]
    assert max(len(chunk["tokens"]) for chunk in chunks) > 1

    joined = [[], []]
    for chunk in chunks:
        calls = joined[chunk["index"]]
        for piece in chunk["delta"].get("tool_calls", ()):
            if (index := piece.pop("index")) == len(calls):
                calls.append(piece)
            else:
                assert piece == {"function": {"arguments": piece["function"]["arguments"]}}
                calls[index]["function"]["arguments"] += piece["function"]["arguments"]
    assert joined == [choice["message"]["tool_calls"] for choice in whole["choices"]]
    assert min(map(len, joined)) > 1
    assert len({call["id"] for calls in joined for call in calls}) == sum(map(len, joined))


def test_a_named_call_and_its_result_make_a_conversation(server):
    create = server.openai.chat.completions.create
    named = {"type": "function", "function": {"name": "Zoom"}}
    message = create(**SEEDED, tools=TOOLS, tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    assert call.function.name == "Zoom"
    Zoom.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": [image_part(56, 56)]}
    follow_up = SEEDED | {"messages": [*QUESTION["messages"], message, result], "max_tokens": 4}
    for choice in ("auto", "none"):
        reply = create(**follow_up, tools=TOOLS, tool_choice=choice).choices[0]
        assert (reply.finish_reason, reply.message.tool_calls) == ("length", None)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}-[a-c]"}, "[0-9]{3}-[a-c]"),
        ({"choice": ["red", "blue"]}, "red|blue"),
        ({"grammar": 'root ::= "(" ("x" | "y") ")"'}, r"\([xy]\)"),
        ({"json": {"enum": [1, 2]}}, r"\s*[12]\s*"),
    ],
)
def test_structured_outputs_on_both_routes(server, constraint, pattern):
    fields = {"structured_outputs": constraint, "max_tokens": 50, "seed": 0}
    (chat,) = server.ask("hi", **fields).json()["choices"]
    (text,) = server.http.post("/v1/completions", json={"prompt": "hi"} | fields).json()["choices"]
    assert re.fullmatch(pattern, chat["message"]["content"])
    assert re.fullmatch(pattern, text["text"])
    assert chat["finish_reason"] == text["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("name", "kind", "value", "bad"),
    [
        ("guided_json", "json", {"enum": [1, 2]}, FLOAT),
        ("guided_regex", "regex", "[0-9]{3}", "("),
        ("guided_choice", "choice", ["red", "blue"], []),
        ("guided_grammar", "grammar", 'root ::= "x" | "y"', "root"),
        ("json_schema", "json", '{"enum": [1, 2]}', "{"),
        ("regex", "regex", "[0-9]{3}", "("),
        ("ebnf", "grammar", 'root ::= "x" | "y"', "root"),
    ],
)
def test_the_peers_fields_stand_for_structured_outputs(server, name, kind, value, bad):
    def complete(**fields):
        return server.http.post("/v1/completions", json={"prompt": "hi", "seed": 0} | fields)

    ours = {"structured_outputs": {kind: value}}
    assert (
        server.answer("hi", **{name: value}) == server.answer("hi", **ours) != server.answer("hi")
    )
    assert complete(**{name: value}).json()["choices"] == complete(**ours).json()["choices"]
    for fields in {name: bad}, {name: value} | ours:
        for response in server.ask("hi", **fields), complete(**fields):
            assert error_of(response, 400)["param"] == name


def test_logprobs_under_a_grammar_are_the_models_own(server):
    def first_entry(**fields):
        _, (choice,) = server.answer("hi", top_logprobs=5, **fields)
        return choice["logprobs"]["content"][0]

    held = first_entry(structured_outputs={"choice": ["~"]})
    assert held["token"] == "~"
    assert held["top_logprobs"] == first_entry()["top_logprobs"]


def test_grammars_that_wait_to_compile_hold_up_no_plain_request(server):
    assert server.ask("hi", structured_outputs={"choice": ["warm"]}).status_code == 200
    children = psutil.Process(server.process.pid).children()
    (compiler,) = (child for child in children if "compiler_process" in " ".join(child.cmdline()))
    bodies = [QUESTION | {"structured_outputs": {"choice": [f"cold {n}"]}} for n in range(20)]
    with contextlib.ExitStack() as stack:
        stack.callback(compiler.resume)
        compiler.suspend()
        waiting = [server.send_without_waiting(CHAT, body) for body in bodies]
        server.wait_for_metric("num_requests_open", 20)
        assert server.ask("hi").status_code == server.ask(image_part(56, 56)).status_code == 200
        server.wait_for_metric("num_requests_open", 20)
    for number, connection in enumerate(waiting):
        with contextlib.closing(connection):
            (choice,) = json.load(connection.getresponse())["choices"]
        assert choice["message"]["content"] == f"cold {number}"


@pytest.fixture
def eagle_server(checkpoint, tmp_path, shape):
    target, (steps, topk, tokens) = checkpoint("qwen2_vl"), shape
    flags = ("--draft", write_random_head(target, tmp_path))
    flags += ("--draft-steps", steps, "--draft-topk", topk, "--draft-tokens", tokens)
    with running_server(target, *flags, "--max-total-tokens", 16384) as server:
        yield server


@pytest.mark.parametrize(
    ("shape", "concurrency", "with_images"),
    [((3, 1, 4), 4, False), ((4, 2, 8), 32, True)],
    ids=["chain", "tree"],
)
def test_bad_schemas_leave_their_neighbours_as_when_alone(
    eagle_server, server, concurrency, with_images
):
    def healthy(number, on=eagle_server):
        images = [image_part(56, 84, (number * 16, 0, 0))] * with_images
        fields = {"response_format": {"type": "json_object"}, "max_tokens": 100}
        fields |= {"temperature": number % 2, "seed": number}
        return on.answer(*images, f"describe {number} in JSON", **fields)

    def bad(number):
        response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": FLOAT}}
        response = eagle_server.ask("hi", response_format=response_format, stream=number % 2 == 0)
        return error_of(response, 400)

    numbers = range(concurrency // 2)
    with eagle_server.left_healthy(), ThreadPoolExecutor(concurrency) as pool:
        drafted = eagle_server.metric("spec_decode_num_draft_tokens_total")
        alone = [healthy(number) for number in numbers]
        for _ in range(10):
            pairs = [(pool.submit(healthy, n), pool.submit(bad, n)) for n in numbers]
            assert [answer.result() for answer, _ in pairs] == alone
            assert all("float" in error.result()["message"] for _, error in pairs)
        assert eagle_server.metric("spec_decode_num_draft_tokens_total") > drafted
        assert list(pool.map(lambda number: healthy(number, on=server), numbers)) == alone

    for _, (choice,) in alone:
        content = choice["message"]["content"]
        assert content.lstrip().startswith("{")
        assert choice["finish_reason"] == "length" or isinstance(json.loads(content), dict)
