import math

import pytest

from support.server import error_of, image_part, stream_events

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "tell me a story"}]


def chat(server, messages=HELLO, **fields):
    fields = {"max_tokens": 12, "temperature": 0} | fields
    return server.openai.chat.completions.create(
        model=server.model, messages=messages, extra_body=fields
    )


def raw_stream(server, **fields):
    response = server.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields)
    assert response.headers["content-type"].startswith("text/event-stream")
    return response


def about(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "describe this"}]}]


def test_answer_has_openais_shape(server, force):
    answer = chat(server, max_tokens=5, logit_bias=force("a"))
    assert answer.id.startswith("chatcmpl-")
    assert (answer.object, answer.model) == ("chat.completion", "org/tiny")
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "aaaaa")
    assert (choice.index, choice.finish_reason, choice.logprobs) == (0, "length", None)
    assert answer.usage.completion_tokens == 5
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + 5


@pytest.mark.parametrize("messages", [HELLO, about(image_part(112, 56))], ids=["text", "image"])
def test_streamed_equals_whole(server, messages):
    fields = {"model": server.model, "messages": messages, "max_tokens": 24, "n": 2, "seed": 7}
    fields |= {"temperature": 1, "logprobs": True, "top_logprobs": 3}
    whole = server.openai.chat.completions.create(**fields)
    options = {"include_usage": True}
    *chunks, last = server.openai.chat.completions.create(
        **fields, stream=True, stream_options=options
    )
    assert len(whole.choices) == 2
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [e for piece in own for e in piece.logprobs.content] == choice.logprobs.content
        others = [None] * (len(own) - 1)
        assert [piece.delta.role for piece in own] == ["assistant", *others]
        assert [piece.finish_reason for piece in own] == [*others, choice.finish_reason]
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {
        (last.id, "chat.completion.chunk", None)
    }
    assert last.choices == []
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_images_and_their_options_reach_the_model(server):
    def first_logprob(colour):
        answer = chat(server, about(image_part(56, 56, colour)), logprobs=True)
        return answer.choices[0].logprobs.content[0].logprob

    assert first_logprob("red") == first_logprob("red") != first_logprob("blue")
    large = about(image_part(280, 280))
    capped = chat(server, large, mm_processor_kwargs={"max_pixels": 56 * 56})
    assert chat(server, large).usage.prompt_tokens - capped.usage.prompt_tokens == 100 - 4


def test_add_generation_prompt_reaches_the_template(server, tokenizer):
    opening = len(tokenizer.encode("<|im_start|>assistant\n"))
    without = chat(server, add_generation_prompt=False)
    assert chat(server).usage.prompt_tokens == without.usage.prompt_tokens + opening


def test_continue_final_message_leaves_the_turn_open(server, tokenizer):
    messages = [*HELLO, {"role": "assistant", "content": "the cat"}]
    body = {"messages": messages, "continue_final_message": True}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert tokenizer.decode(tokens, False).endswith("<|im_start|>assistant\nthe cat")
    raw = server.openai.completions.create(
        model=server.model, prompt=tokens, max_tokens=12, temperature=0
    )
    assert chat(server, **body).choices[0].message.content == raw.choices[0].text
    both = server.http.post(CHAT, json=body | {"add_generation_prompt": True})
    assert error_of(both, 400)["param"] == "continue_final_message"


@pytest.mark.parametrize("param", ["messages", "tools"])
def test_a_huge_prompt_is_past_the_context(server, param):
    huge = {
        "messages": [{"role": "user", "content": "the cat " * 100_000}],
        "tools": [{"function": {"name": "f", "description": "the cat " * 100_000}}],
    }
    error = error_of(server.http.post(CHAT, json={"messages": HELLO, param: huge[param]}), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert "maximum context length is 4096 tokens" in error["message"]


def test_four_seeded_choices_differ_and_repeat(server):
    first, second = (chat(server, n=4, seed=1, temperature=1, ignore_eos=True) for _ in range(2))
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert len({choice.message.content for choice in first.choices}) == 4
    assert first.choices == second.choices
    assert second.usage.completion_tokens == 4 * 12
    assert second.usage.prompt_tokens == chat(server).usage.prompt_tokens
    assert 0 < second.usage.prompt_tokens_details.cached_tokens < second.usage.prompt_tokens


def test_logprobs_are_the_models_own(server, force):
    def first_entry(**fields):
        answer = chat(server, max_tokens=1, logprobs=True, top_logprobs=20, **fields)
        return answer.choices[0].logprobs.content[0]

    plain = first_entry()
    bent = first_entry(temperature=2, repetition_penalty=2, logit_bias=force("a"))
    assert len(plain.top_logprobs) == 20
    assert plain.logprob == plain.top_logprobs[0].logprob
    assert bent.top_logprobs == plain.top_logprobs
    assert bent.token == "a"
    assert bent.logprob < plain.logprob


def test_split_characters_join_and_line_separators_are_escaped(server, force):
    # In the byte-level alphabet these are C2 and 85, which together are U+0085.
    fields = {"logit_bias": force("Â", "ħ"), "top_k": 2, "temperature": 100, "seed": 0}
    options = {"include_tokens": True}
    response = raw_stream(server, max_tokens=40, logprobs=True, stream_options=options, **fields)
    assert response.content.isascii()
    choices = [event["choices"][0] for event in stream_events(response.text)]
    content = "".join(choice["delta"]["content"] for choice in choices)
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert "\x85" in content
    assert len(entries) == 40
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == content
    assert {entry["token"] for entry in entries[:-1]} == {"\\xc2", "\\x85"}
    assert all(math.isfinite(entry["logprob"]) for entry in entries)
    tokens = [token for choice in choices for token in choice["tokens"]]
    for choice in choices:
        assert "".join(token["text"] for token in choice["tokens"]) == choice["delta"]["content"]
    ends = [e["token"] for e, t in zip(entries, tokens, strict=True) if t["text"] == "\x85"]
    assert ends == ["\\x85"] * content.count("\x85")


def test_immediate_eos_still_sends_a_content_chunk(server, force):
    (event,) = stream_events(raw_stream(server, logit_bias=force("<|im_end|>")).text)
    assert event["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert event["choices"][0]["finish_reason"] == "stop"
    assert "usage" not in event


def test_one_chunk_a_step_with_running_usage(server, force):
    options = {"include_usage": True, "continuous_usage_stats": True}
    response = raw_stream(server, max_tokens=4, logit_bias=force("a"), stream_options=options)
    events = stream_events(response.text)
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 4, 4]
    assert [len(event["choices"]) for event in events] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("fields", "content", "reason", "count"),
    [
        ({"stop": "aaa"}, "", "stop", 3),
        ({"stop": ["x", "aab"]}, "aaaaaa", "length", 6),
        ({"stop": "a", "min_tokens": 3}, "aaa", "stop", 4),
    ],
)
def test_stop_strings(server, force, fields, content, reason, count):
    options = {"include_usage": True}
    response = raw_stream(
        server, max_tokens=6, logit_bias=force("a"), stream_options=options, **fields
    )
    *events, last = stream_events(response.text)
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == content
    assert events[-1]["choices"][0]["finish_reason"] == reason
    assert last["usage"]["completion_tokens"] == count


def test_stop_token_ids_may_be_numeric_strings(server, force):
    answer = chat(server, logit_bias=force("a"), stop_token_ids=list(force("a")))
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)


def test_ignore_eos(server, force):
    answer = chat(server, logit_bias=force("<|im_end|>"), ignore_eos=True)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 12)


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(["tools", "stop", "n", "seed", "stream", "logprobs", "stream_options"]),
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "stop": []},
        {"response_format": {"type": "text"}, "modalities": ["text"], "user": "someone"},
        {"stream_options": {"include_usage": None}, "max_tokens": 12.0},
        {"model": "org/tiny/"},
    ],
)
def test_fields_that_ask_for_nothing_change_nothing(server, fields):
    assert chat(server, **fields).choices == chat(server).choices


def test_message_variants_are_accepted(server):
    def conversation(role, empty, **extra):
        turns = [{"role": role, "content": "be a cat"}, {**HELLO[0], **extra}]
        return chat(
            server, [*turns, {"role": "assistant", "content": empty}, *HELLO], logprobs=True
        )

    variant = conversation("developer", None, name="ann")
    assert variant.choices == conversation("system", "").choices


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_cached_tokens_follow_the_salt_and_the_flush(server, method):
    def cached(salt):
        return chat(server, cache_salt=salt).usage.prompt_tokens_details.cached_tokens

    assert cached(method) == 0
    assert cached(method) > 0
    assert cached(method + " again") == 0
    assert server.http.request(method, "/flush_cache").status_code == 200
    assert cached(method) == 0
