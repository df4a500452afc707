"""Answers that are too large to build at once, and the text that special tokens add."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from mmserve.api.async_engine import Generation
from mmserve.api.metrics import Metrics
from mmserve.api.protocols.chat import ChatAnswer, ChatBody
from mmserve.api.protocols.completions import CompletionAnswer, CompletionBody
from mmserve.api.transport import AnswerResponse
from mmserve.request import Delta, EngineStats, Prompt, Request, Token, Usage
from mmserve.sampling_params import SamplingParams
from support.server import stream_events

N, LENGTH = 16, 100
TOP = tuple((token_id, -token_id / 7) for token_id in range(20))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_chat", [True, False])
def test_other_tasks_run_while_a_large_answer_is_built(is_chat, stream):
    params = SamplingParams(n=N, logprobs=True, top_logprobs=20)
    request, spelled, bodies = Request("id", Prompt([1]), params, LENGTH), [], []
    frontend = SimpleNamespace(
        model_name="m",
        admin=SimpleNamespace(bind_fingerprint=lambda adapter: str),
        token_bytes=lambda token_id: spelled.append(1) or b"%d" % token_id,
        engine=SimpleNamespace(stats=EngineStats()),
        info=SimpleNamespace(device="", kernels="", dtype="", products=""),
    )

    async def send(message):
        bodies.append(message.get("body", b""))

    async def counts_between_turns():
        generation = Generation([request], Metrics(frontend), 0, 10, abort=None)
        for step in range(LENGTH):
            end = ("length", Usage(LENGTH, 0, LENGTH, 0, 0)) if step == LENGTH - 1 else ()
            for index in range(N):
                generation.add(
                    Delta("id", index, "é", [Token(3, -1.0, TOP, "é".encode())], *end), 0
                )
        if is_chat:
            answer = ChatAnswer(request, frontend, ChatBody(messages=[{}], stream=stream))
        else:
            answer = CompletionAnswer([request], frontend, CompletionBody(prompt="", stream=stream))
        response = AnswerResponse(nullcontext(generation), answer)
        task, counts = asyncio.create_task(response({}, asyncio.Event().wait, send)), []
        while not task.done():
            await asyncio.sleep(0)
            counts.append(len(spelled))
            spelled.clear()
        await task
        return counts

    counts = asyncio.run(counts_between_turns())
    assert sum(counts) >= N * LENGTH * 20 and max(counts) < sum(counts) / 4
    text = b"".join(bodies).decode()
    if stream:
        assert len(stream_events(text)) == N * LENGTH
        return
    answer = json.loads(text)
    assert [choice["index"] for choice in answer["choices"]] == list(range(N))
    assert answer["usage"]["completion_tokens"] == N * LENGTH
    for choice in answer["choices"]:
        assert choice.get("text", choice.get("message", {}).get("content")) == "é" * LENGTH
        assert {len(column) for column in choice["logprobs"].values()} == {LENGTH}


def test_the_time_to_write_a_large_chunk_is_not_held_against_the_client():
    request = Request("id", Prompt([1]), SamplingParams(), LENGTH)
    frontend = SimpleNamespace(model_name="m", engine=SimpleNamespace(stats=EngineStats()))
    frontend.info = SimpleNamespace(device="", kernels="", dtype="", products="")
    answer = SimpleNamespace(
        is_stream=True,
        stream=lambda index, delta: ["x" * 2**17] * (1 if delta.text else LENGTH),
        end_stream=lambda: ["done"],
        fail_stream=lambda error: [str(error)],
    )
    last = []

    async def send(message):
        last[:] = [message.get("body")]

    async def run():
        generation = Generation([request], Metrics(frontend), 0, 10, abort=lambda _: None)
        response = AnswerResponse(nullcontext(generation), answer)
        task = asyncio.create_task(response({}, asyncio.Event().wait, send))
        for step in range(LENGTH):
            generation.add(Delta("id", 0, "a" if step else "", []), 0)
            await asyncio.sleep(0)
        generation.add(Delta("id", 0, "a", [], "length"), 0)
        await task

    asyncio.run(run())
    assert last == [b"done"]


def test_a_large_answer_arrives_whole_and_a_small_one_declares_its_length(server):
    fields = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    small, large = (server.ask("hi", n=n, max_tokens=20, **fields) for n in (1, 16))
    assert int(small.headers["content-length"]) == len(small.content)
    assert "content-length" not in large.headers
    (choice,) = small.json()["choices"]
    assert large.json()["choices"] == [choice | {"index": index} for index in range(16)]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "", "length"),
        ({"skip_special_tokens": False}, "<|vision_end|>" * 2, "length"),
        ({"stop": "<|vision_end|>"}, "", "stop"),
        ({"stop": "<|vision_end|>", "include_stop_str_in_output": True}, "<|vision_end|>", "stop"),
        ({"stop": "_end", "skip_special_tokens": False}, "<|vision", "stop"),
    ],
)
def test_special_tokens_can_be_shown_and_stopped_at(server, force, fields, text, reason):
    (choice,) = server.ask("hi", logit_bias=force("<|vision_end|>"), **fields).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, reason)
