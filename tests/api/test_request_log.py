"""Each request's id, its line in the log, and the times that the metrics take from it."""

import contextlib
import json
import re

import pytest

from support.server import CHAT, image_part, stream_events

BODY = {"messages": [{"role": "user", "content": "my secret"}], "max_tokens": 4, "seed": 0}
ENDLESS = BODY | {"max_tokens": None, "ignore_eos": True, "n": 4}
PHASES = ("queue", "encode", "prefill", "decode")


def fields_of(server, request_id):
    """The one line with this id, read as logfmt."""
    ids = f"(?:{re.escape(request_id)}|{re.escape(json.dumps(request_id))})"
    pattern = rf"(?m)^\S+ \S+ INFO Request (id={ids} .*)\n"
    server.wait_for_log(pattern)
    (line,) = re.findall(pattern, server.log)
    pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', line)
    assert " ".join(map("=".join, pairs)) == line
    return {name: json.loads(text) if text[0] == '"' else text for name, text in pairs}


@pytest.mark.parametrize("stream", [False, True])
def test_the_line_agrees_with_the_answer_and_holds_no_content(server, force, stream):
    body = {"prompt": ["my secret " * 20, "yours"], "n": 2, "max_tokens": 8, "seed": 0}
    body |= {"logit_bias": force("a"), "stop": "aaa", "stream": stream}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    start = len(server.log)
    response = server.http.post("/v1/completions?key=secret", json=body)
    usage = (stream_events(response.text)[-1] if stream else response.json())["usage"]
    fields = fields_of(server, response.headers["x-request-id"])
    times = {name: fields.pop(name) for name in (*PHASES, "first_token", "total")}
    assert all(re.fullmatch(r"\d+\.\d{3}s", text) for text in times.values())
    assert fields == {
        "id": response.headers["x-request-id"],
        "method": "POST",
        "path": "/v1/completions",
        "status": "200",
        "model": "org/tiny",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": str(usage["prompt_tokens_details"]["cached_tokens"]),
        "completion_tokens": str(usage["completion_tokens"]),
        "finish_reason": "stop",
    }
    assert "secret" not in server.log[start:]


def test_a_refusal_is_logged_without_its_message(server):
    start = len(server.log)
    response = server.http.post(CHAT, json=BODY | {"model": "secret"})
    assert "secret" in response.text
    fields = fields_of(server, response.headers["x-request-id"])
    assert (fields.keys(), fields["status"]) == ({"id", "method", "path", "status", "total"}, "404")
    assert "secret" not in server.log[start:]


def test_a_clients_text_stays_text(server):
    request_id = 'a" status=200 \\ %s'
    response = server.http.get("/%0AINFO%1B x=é" + "z" * 500, headers={"x-request-id": request_id})
    assert response.headers["x-request-id"] == request_id
    fields = fields_of(server, request_id)
    assert (fields["status"], fields["path"]) == ("404", "/\nINFO\x1b x=é".ljust(128, "z"))


@pytest.mark.parametrize("given", [b"x" * 201, b"caf\xe9", b"a\tb"])
def test_an_unusable_id_is_replaced_and_the_log_says_so(server, given):
    made = server.http.get("/v1/models", headers={"x-request-id": given}).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", made)
    assert fields_of(server, made)["id_replaced"] == "true"


def test_anthropics_routes_also_have_its_header(server):
    headers = server.http.post("/v1/messages/count_tokens").headers
    assert headers["request-id"] == headers["x-request-id"]
    assert "request-id" not in server.http.post(CHAT).headers


def test_requests_with_one_id_stay_apart(server):
    headers, body = {"x-request-id": "same"}, BODY | {"ignore_eos": True}
    with server.engine_paused():
        gone = server.send_without_waiting(CHAT, ENDLESS, headers)
        kept = server.send_without_waiting(CHAT, body, headers)
        server.wait_for_metric("num_requests_open", 2)
        gone.close()
        fields = fields_of(server, "same")
    assert (fields["status"], fields["error"]) == ("499", "disconnect")
    with contextlib.closing(kept):
        assert json.load(kept.getresponse())["usage"]["completion_tokens"] == 4


def test_a_hang_up_in_mid_stream_is_logged_with_the_tokens_so_far(server):
    with server.http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as response:
        next(line for line in response.iter_lines() if re.search('"content":"[^"]', line))
    fields = fields_of(server, response.headers["x-request-id"])
    assert (fields["status"], fields["error"]) == ("200", "disconnect")
    assert int(fields["completion_tokens"]) > 0


def test_polls_have_an_id_and_no_line_and_cors_is_off(server):
    origin = {"origin": "https://app.example"}
    polls = [server.http.get(path, headers=origin) for path in ("/health", "/metrics")]
    fields_of(server, server.http.get("/v1/models").headers["x-request-id"])
    for response in polls:
        assert response.headers["x-request-id"] not in server.log
        assert "access-control-allow-origin" not in response.headers


def test_each_phase_counts_only_the_choices_that_had_it(server):
    names = [f"request_{phase}_time_seconds" for phase in PHASES]
    names += ["time_to_first_token_seconds", "request_max_num_generation_tokens"]

    def counts(send):
        def read():
            values = {sample.name: sample.value for sample in server.samples()}
            return [[values[f"mmserve:{name}_{end}"] for end in ("count", "sum")] for name in names]

        before = read()
        assert send().status_code == 200
        changes = [
            (new[0] - old[0], new[1] - old[1]) for new, old in zip(read(), before, strict=True)
        ]
        assert all(bool(count) == bool(total) for count, total in changes[:-1])
        return [count for count, _ in changes], changes[-1][1]

    picture = image_part(56, 56, (1, 2, 3))
    assert counts(lambda: server.ask(picture, ignore_eos=True)) == ([1, 1, 1, 1, 1, 1], 2)
    assert counts(lambda: server.ask("hi", n=3, ignore_eos=True)) == ([3, 0, 3, 3, 3, 1], 2)
    scored = {"prompt": "a cat", "max_tokens": 0, "echo": True, "logprobs": 0, "seed": 0}
    assert counts(lambda: server.http.post("/v1/completions", json=scored)) == (
        [1, 0, 1, 0, 0, 1],
        0,
    )
