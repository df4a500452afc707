import json
import math

import openai
import pytest

from support.server import error_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "hi", "max_tokens": 1},
}


def refusal(server, path, fields):
    """Asks for a stream, to show that the error comes first."""
    body = json.dumps(VALID[path] | {"stream": True} | fields)
    return error_of(server.http.post(path, content=body), 400)


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'"hi"', b'{"a": "\xff"}', b"[" * 5000, b"9" * 5000], ids=range(7)
)
def test_body_that_is_no_json_object(server, body):
    assert "JSON" in error_of(server.http.post(CHAT, content=body), 400)["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["hi"]}, "messages[0]"),
        (COMPLETIONS, {"prompt": ["a\ud800"]}, "prompt[0]"),
        (CHAT, {"chat_template_kwargs": {"\udfff": 1}}, "chat_template_kwargs"),
        (CHAT, {"metadata": json.loads("[" * 200 + "]" * 200)}, "metadata"),
        (CHAT, {"temperature": math.nan}, "temperature"),
        (CHAT, {"temperature": "warm"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": 10**400}, "top_p"),
        (CHAT, {"logit_bias": {"5": math.inf}}, "logit_bias.5"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 1.5}, "max_completion_tokens"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"stop": ["a", 1]}, "stop[1]"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        (CHAT, {"stop": list(map(str, range(65)))}, "stop"),
        (CHAT, {"tools": [{"type": "retrieval"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": ["hi", 5]}, "prompt"),
        (COMPLETIONS, {"prompt": [[5], [999999]]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": ["hi"] * 257}, "prompt"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    ],
)
def test_bad_value_is_named(server, path, fields, param):
    assert refusal(server, path, fields)["param"] == param


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"content": "hi"}]},
        {"messages": [{"role": ["user"], "content": "hi"}]},
        saying(5),
        saying([5]),
        saying([{"type": "text", "text": 5}]),
        saying([{"type": "input_audio", "input_audio": {}}]),
        saying([{"type": "image_url"}]),
        saying([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        saying("z" * 5000),
    ],
)
def test_bad_message_is_named(server, fields):
    assert refusal(server, CHAT, fields)["param"].startswith("messages")


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (COMPLETIONS, "tools", [{"type": "function", "function": {"name": "f"}}]),
        (CHAT, "functions", [{"name": "f"}]),
        (CHAT, "guided_whitespace_pattern", " "),
        (CHAT, "audio", {"voice": "alloy"}),
        (CHAT, "use_beam_search", True),
        (CHAT, "echo", True),
        (COMPLETIONS, "suffix", "the end"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "continue_token_ids", [5]),
    ],
)
def test_unsupported_option_is_named(server, path, name, value):
    error = refusal(server, path, {name: value})
    assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    assert name in error["message"]


HUGE = "z" * 2**20


@pytest.mark.parametrize(
    "fields",
    [
        {"model": HUGE},
        {"messages": [{"role": HUGE, "content": "hi"}]},
        saying([{"type": HUGE}]),
        saying([{"type": "image_url", "image_url": HUGE}]),
        {"logit_bias": {HUGE: 1}},
        {HUGE: math.nan},
        {"mm_processor_kwargs": {HUGE: 1}},
        {"mm_processor_kwargs": {"max_pixels": HUGE}},
        {"tool_choice": HUGE},
        {"response_format": {"type": HUGE}},
    ],
    ids=range(10),
)
def test_an_error_quotes_only_the_start_of_a_value(server, fields):
    response = server.http.post(CHAT, content=json.dumps(VALID[CHAT] | fields))
    assert response.status_code in (400, 404)
    assert len(response.content) < 2500


def test_unknown_field_is_accepted_and_logged_once_without_any_content(server):
    fields = {"odd\nfield": "secret value", "y" * 5000: 1} | saying("secret prompt")
    for _ in range(2):
        assert server.http.post(CHAT, json=VALID[CHAT] | fields).status_code == 200
    assert server.log.count("odd\\nfield") == 1
    assert "y" * 64 in server.log
    assert "y" * 65 not in server.log
    assert "secret" not in server.log


def test_wrong_model(server):
    with pytest.raises(openai.NotFoundError) as refused:
        server.openai.chat.completions.create(model="other", **VALID[CHAT])
    assert (refused.value.param, refused.value.code) == ("model", "model_not_found")
    assert error_of(server.http.get("/v1/models/other"), 404)["code"] == "model_not_found"


def test_wrong_route_and_method(server):
    assert "/v1/embeddings" in error_of(server.http.post("/v1/embeddings"), 404)["message"]
    response = server.http.get(CHAT)
    assert "GET" in error_of(response, 405)["message"]
    assert response.headers["allow"] == "POST"
