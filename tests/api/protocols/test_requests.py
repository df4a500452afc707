"""What requests for responses and messages mean, and how they are refused."""

import json

import anthropic
import openai
import pytest

from mmserve.api.errors import ApiError
from mmserve.api.protocols.anthropic import MessagesBody
from mmserve.api.protocols.response_store import ResponseStore, Turn
from mmserve.api.protocols.responses import ResponsesBody
from mmserve.inputs.context import PreprocessContext
from support.server import CHAT, anthropic_error_of, error_of

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "hi"}
BROKEN = "data:image/png;base64,AAAA"
BROKEN_BLOCK = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
FLOAT = {"type": "object", "properties": {"price": {"type": "float"}}}
TEXT = {"type": "text", "text": "a"}


def user(*content):
    return {"role": "user", "content": list(content)}


def call(name):
    return {"id": name, "type": "function", "function": {"name": "f", "arguments": {}}}


def assistant(content="", reasoning=None, calls=None):
    fields = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", **fields}


def test_the_items_of_one_answer_make_one_message():
    def thought(**fields):
        return {"type": "reasoning", "summary": []} | fields

    def said(text):
        return {"role": "assistant", "content": [{"type": "output_text", "text": text}]}

    function_call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    items = [HI, thought(content=[{"text": "hm"}]), said("a"), function_call]
    items += [{"type": "function_call_output", "call_id": "1", "output": "done"}]
    items += [thought(encrypted_content="x"), said("b"), said("c"), thought(summary=[TEXT])]
    made = call("1") | {"function": {"name": "f", "arguments": "{}"}}
    assert ResponsesBody(instructions="brief").to_chat([], items, PreprocessContext()).messages == [
        {"role": "system", "content": "brief"},
        HI,
        assistant("a", "hm", [made]),
        {"role": "tool", "content": "done", "tool_call_id": "1"},
        assistant("b"),
        assistant("c"),
        assistant(reasoning="a"),
    ]


def test_each_tool_result_is_a_message_and_a_failed_one_says_so():
    uses = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in "12"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": "no"} for name in "12"]
    answer = [{"type": "thinking", "thinking": "hm", "signature": ""}, TEXT, *uses]
    messages = [HI, {"role": "assistant", "content": answer}]
    messages += [user(results[0], results[1] | {"is_error": True}, TEXT)]
    chat = MessagesBody(messages=messages).to_chat(PreprocessContext())
    assert chat.messages == [
        HI,
        assistant("a", "hm", [call("1"), call("2")]),
        {"role": "tool", "content": "no", "tool_call_id": "1"},
        {"role": "tool", "content": "Error: no", "tool_call_id": "2"},
        user(TEXT),
    ]
    assert not chat.continue_final_message


def test_a_last_assistant_message_is_continued(server):
    body = {"messages": [HI, {"role": "assistant", "content": "It is"}], "max_tokens": 12}
    body |= {"temperature": 0}
    (continued,), (fresh,) = (
        server.http.post(CHAT, json=body | {"continue_final_message": flag}).json()["choices"]
        for flag in (True, False)
    )
    (block,) = server.http.post(MESSAGES, json=body).json()["content"]
    assert block["text"] == continued["message"]["content"] != fresh["message"]["content"]


def test_the_system_prompt_leaves_out_a_header_that_changes_with_each_request():
    texts = ["x-anthropic-billing-header: cch=1a2b3;", "You are X.", "Be brief."]
    body = MessagesBody(messages=[HI], system=[TEXT | {"text": text} for text in texts])
    assert body.to_chat(PreprocessContext()).messages[0]["content"] == "You are X.\nBe brief."


def test_a_limit_that_cannot_fit_is_refused_with_the_numbers(server):
    count = server.http.post(f"{MESSAGES}/count_tokens", json={"messages": [HI]}).json()
    context = server.openai.models.list().data[0].max_model_len
    response = server.http.post(MESSAGES, json={"messages": [HI], "max_tokens": 10**6})
    numbers = f"{count['input_tokens']} + 1000000 > {min(context, 16384)}"
    message = anthropic_error_of(response, 400)["message"]
    assert message == f"input length and `max_tokens` exceed context limit: {numbers}"


def test_a_namespaces_function_is_called_and_sent_back_by_both_names(server):
    function = {"type": "function", "name": "read"}
    tools = [{"type": "namespace", "name": "files", "description": "Mine.", "tools": [function]}]
    body = {"input": [HI], "tools": tools, "tool_choice": "required", "seed": 0}
    body |= {"parallel_tool_calls": False, "max_output_tokens": 200}
    (item,) = server.http.post(RESPONSES, json=body).json()["output"]
    assert (item["namespace"], item["name"], item["status"]) == ("files", "read", "completed")
    chat = ResponsesBody(tools=tools).to_chat([], [HI, item], PreprocessContext())
    assert chat.tools[0]["function"] == {"name": "files.read", "description": "Mine.\n"}
    assert chat.messages[1]["tool_calls"][0]["function"]["name"] == "files.read"


def test_a_stop_sequence_is_named(server, force):
    message = server.anthropic.messages.create(
        model=server.model,
        messages=[HI],
        max_tokens=9,
        stop_sequences=["b", "aaa"],
        extra_body={"logit_bias": force("a"), "seed": 0},
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "aaa")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "at least one item"),
        ({"input": 5}, "input", "a string or a list"),
        ({"input": "hi " * 40_000}, "input", "maximum context length"),
        ({"input": [HI] * 20_000}, "input", "has 20000 messages"),
        ({"input": [HI, {"role": "tool", "content": "a"}]}, "input[1].role", "must be user"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "a string"),
        ({"input": [{"id": "msg_a_0"}]}, "input[0]", "no stored item"),
        ({"input": [user({"type": "input_audio"})]}, "input[0].content[0]", "input_audio"),
        (
            {"input": [user({"type": "input_file", "file_id": "f"})]},
            "input[0].content[0]",
            "file_id",
        ),
        (
            {
                "instructions": "a",
                "input": [user(TEXT, {"type": "input_image", "image_url": BROKEN})],
            },
            "input[0].content[1]",
            "input[0].content[1]",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
        ({"text": {"format": {"type": "json_schema", "schema": FLOAT}}}, "text.format", "float"),
        ({"reasoning": {"effort": "lots"}}, "reasoning.effort", "reasoning.effort must be"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "max_output_tokens of 1000000"),
        ({"previous_response_id": "resp_a"}, "previous_response_id", "not stored"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"guided_regex": "("}, "guided_regex", "guided_regex"),
    ],
)
def test_a_bad_request_for_a_response_is_named_in_its_own_terms(server, fields, param, words):
    error = error_of(server.http.post(RESPONSES, json={"input": "hi"} | fields), 400)
    assert error["param"] == param and words in error["message"]


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"system": "a", "messages": [user(TEXT, BROKEN_BLOCK)]}, "messages[0].content[1]"),
        (
            {
                "messages": [
                    user({"type": "tool_result", "tool_use_id": "", "content": [BROKEN_BLOCK]})
                ]
            },
            "messages[0].content[0].content[0]",
        ),
        (
            {"messages": [user({"type": "image", "source": {"type": "file"}})]},
            "messages[0].content[0].source has the type 'file'",
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content must be"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0] has the type"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences takes at most 64"),
        ({"output_config": {"format": {"type": "json_schema", "schema": FLOAT}}}, "output_config"),
        ({"thinking": {"type": "deep"}}, "thinking has the type"),
        ({"system": "hi " * 40_000}, "prompt is too long"),
        ({"top_logprobs": 2}, "top_logprobs is not supported"),
    ],
)
def test_a_bad_request_for_a_message_is_named_in_its_own_terms(server, fields, start):
    response = server.http.post(MESSAGES, json={"messages": [HI], "max_tokens": 2} | fields)
    error = anthropic_error_of(response, 400)
    assert error["type"] == "invalid_request_error" and error["message"].startswith(start)


def test_anthropics_sdk_knows_the_errors(server):
    with pytest.raises(anthropic.NotFoundError) as caught:
        server.anthropic.messages.create(model="other", messages=[HI], max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"
    assert anthropic_error_of(server.http.get(MESSAGES), 405)
    assert "JSON" in anthropic_error_of(server.http.post(MESSAGES, content="{"), 400)["message"]


@pytest.mark.parametrize(("path", "name"), [(RESPONSES, "input"), (MESSAGES, "messages")])
def test_half_an_emoji_is_replaced_as_in_a_chat(server, path, name):
    def count(text):
        body = json.dumps({name: [{"role": "user", "content": text}]})
        url = path + ("/input_tokens" if path == RESPONSES else "/count_tokens")
        return server.http.post(url, content=body).json()["input_tokens"]

    assert count("cut \ud83d") == count("cut \ufffd") > count("cut")


def test_a_response_is_stored_until_it_is_deleted(server):
    responses = server.openai.responses

    def ask(text, **fields):
        return responses.create(
            model=server.model, input=text, temperature=0, max_output_tokens=4, **fields
        )

    first = ask("one", instructions="only for this turn", metadata={"a": "b"})
    assert responses.retrieve(first.id) == first and first.metadata == {"a": "b"}
    second = ask("two", previous_response_id=first.id)
    third = ask("three", previous_response_id=second.id, store=False)
    history = [HI | {"content": "one"}, *first.output, HI | {"content": "two"}, *second.output]
    spelled_out = ask([*history, HI | {"content": "three"}])
    assert third.output_text == spelled_out.output_text
    assert third.usage.input_tokens == spelled_out.usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(third.id)
    with pytest.raises(openai.BadRequestError, match="no earlier reference"):
        ask([{"id": first.output[0].id}] * 2)

    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.delete(first.id)
    with pytest.raises(openai.BadRequestError) as caught:
        ask("three", previous_response_id=second.id)
    assert caught.value.code == "previous_response_not_found"


def test_the_store_drops_what_was_used_longest_ago_and_never_gives_half_a_history():
    store = ResponseStore(10_000)

    def put(name, previous=None, size=2000):
        is_stored = store.put_input(name, Turn([{"said": name}], previous, size))
        return is_stored and store.put_response({"id": name, "output": []})

    def said(name):
        return [item["said"] for turn in store.history(name) for item in turn.items]

    assert put("a") and put("old") and put("b", "a") and not put("huge", size=10_001)
    assert said("b") == ["a", "b"]
    assert put("c", "b") and put("d", "c")
    assert said("d") == ["a", "b", "c", "d"]
    assert put("e", "d")
    for name in "old", "e", "input of e":
        with pytest.raises(ApiError, match="is not stored"):
            store.history(name)
    assert not ResponseStore(0).put_input("a", Turn([], None, 1))


def test_a_reference_costs_only_its_item():
    store, item = ResponseStore(10**6), {"id": "msg_a_0", "content": "short"}
    store.put_response({"id": "resp_a", "output": [item], "instructions": "long" * 10_000})
    items, size = store.resolve([{"id": "msg_a_0"}, HI], PreprocessContext())
    assert items == [item, HI] and 0 < size < 1000
