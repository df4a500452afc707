"""The key and the limits, on a server that sets them all low."""

import contextlib
import json
import socket

import anthropic
import httpx
import openai
import pytest

from support.images import user_turn
from support.server import (
    CHAT,
    DEADLINE_SECONDS,
    error_of,
    image_part,
    running_server,
    stream_events,
    url_part,
)

KEY = "correct-horse"
HELLO = {"messages": [user_turn("hello")], "max_tokens": 1}
# Tens of megabytes of chunks: more than the sockets between client and server can hold.
FLOOD = HELLO | {"max_tokens": 4000, "ignore_eos": True, "n": 4, "stream": True}
FLOOD |= {"logprobs": True, "top_logprobs": 20}
LIMITS = {
    "max-open-requests": 3,
    "max-body-bytes": 100_000,
    "max-body-values": 1000,
    "max-images": 2,
    "max-image-pixels": 100 * 100,
    "max-n": 4,
    "max-stop-strings": 2,
    "max-top-logprobs": 25,
    "max-schema-bytes": 300,
    "max-schema-depth": 3,
    "client-timeout": 1,
    "fetch-timeout": 0.5,
    "allowed-media-networks": "127.0.0.1",
    "max-total-tokens": 16384,
}


@pytest.fixture(scope="module")
def strict_server(checkpoint):
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    with running_server(checkpoint("idefics3"), *flags, env={"MMSERVE_API_KEY": KEY}) as server:
        yield server


@pytest.fixture
def strict(strict_server):
    with strict_server.left_healthy():
        yield strict_server


def test_the_key_guards_all_but_health_and_the_playground(strict):
    guarded = [CHAT, "/v1/completions", "/tokenize", "/detokenize", "/flush_cache", "/metrics"]
    guarded += ["/v1/models", "/v1/models/x", "/nothing", "/health/", "/playground"]
    wrong = [None, KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", b"Bearer \xe9"]
    with httpx.Client(base_url=strict.url, trust_env=False) as stranger:
        for path in guarded:
            for method in ("GET", "POST"):
                for value in wrong:
                    headers = {"Authorization": value} if value else {}
                    response = stranger.request(method, path, headers=headers)
                    assert error_of(response, 401)["code"] == "invalid_api_key"
        assert stranger.get("/health").status_code == 200
        page = stranger.get("/")
        assert page.text == stranger.get("/playground/index.html").text
        assert "default-src 'none'" in page.headers["content-security-policy"]
        for name in ("..%2fgate.py", "..%2fmetrics", "%2e%2e"):
            error_of(stranger.get(f"/playground/{name}"), 404)
    assert strict.openai.models.list().data
    with pytest.raises(openai.AuthenticationError):
        strict.openai.with_options(api_key="wrong").models.list()
    assert KEY not in strict.log


def test_anthropics_sdk_sends_the_key_in_its_own_header(strict):
    question = {"model": strict.model, "messages": [{"role": "user", "content": "hi"}]}
    assert strict.anthropic.messages.count_tokens(**question).input_tokens
    with pytest.raises(anthropic.AuthenticationError) as caught:
        strict.anthropic.with_options(api_key=f"{KEY}x").messages.count_tokens(**question)
    assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_aborts_with_the_key_on(strict, stream):
    aborted = strict.metric("request_success_total", finished_reason="abort")
    with contextlib.closing(strict.send_without_waiting(CHAT, FLOOD | {"stream": stream})):
        strict.wait_for_metric("num_requests_running", 4)
    strict.wait_for_metric("request_success_total", aborted + 4, finished_reason="abort")


def schema(depth=1, padding=0):
    nested = {"type": "integer", "description": " " * padding}
    for _ in range(depth - 1):
        nested = {"type": "array", "items": nested}
    return {"structured_outputs": {"json": nested}}


@pytest.mark.parametrize(
    ("limit", "make", "most"),
    [
        ("max-body-values", lambda count: {"metadata": [0] * (count - 20)}, 1000),
        ("max-images", lambda count: {"messages": [user_turn(*[image_part(8, 8)] * count)]}, 2),
        ("max-image-pixels", lambda side: {"messages": [user_turn(image_part(side, 100))]}, 100),
        ("max-n", lambda count: {"n": count}, 4),
        ("max-stop-strings", lambda count: {"stop": list("abcdef"[:count])}, 2),
        ("max-top-logprobs", lambda count: {"logprobs": True, "top_logprobs": count}, 25),
        ("max-schema-bytes", lambda count: schema(padding=count), 200),
        ("max-schema-depth", lambda depth: schema(depth), 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_flag_moves_its_limit(strict, limit, make, most):
    assert strict.http.post(CHAT, json=HELLO | make(most)).status_code == 200
    response = strict.http.post(CHAT, json=HELLO | make(most * 2) | {"stream": True})
    error = error_of(response, 413 if "body" in limit else 400)
    assert str(LIMITS[limit]) in error["message"].replace(",", "")


def test_commas_in_text_are_no_values(strict):
    text = '[{"a,\\' * LIMITS["max-body-values"]
    assert strict.http.post(CHAT, json=HELLO | {"user": text}).status_code == 200


def test_a_body_may_reach_the_limit_and_not_pass_it(strict):
    body = json.dumps(HELLO).ljust(LIMITS["max-body-bytes"]).encode()
    for wrap in (bytes, lambda data: iter([data[:50], data[50:]])):
        assert strict.http.post(CHAT, content=wrap(body)).status_code == 200
        error = error_of(strict.http.post(CHAT, content=wrap(body + b" ")), 413)
        assert "--max-body-bytes" in error["message"]


@pytest.mark.parametrize(
    ("headers", "start", "status"),
    [
        ({"Content-Length": 10**12}, b"{", 413),
        ({"Transfer-Encoding": "chunked"}, b"ffffff\r\n" + b" " * 100_001, 413),
        ({"Content-Length": 100}, b"{", 408),
    ],
    ids=["declared", "chunked", "stalled"],
)
def test_a_body_that_never_ends_is_answered(strict, headers, start, status):
    with contextlib.closing(strict.send_without_waiting(CHAT, start, headers)) as connection:
        assert connection.getresponse().status == status


def test_headers_that_never_end_are_answered(strict):
    url = httpx.URL(strict.url)
    with socket.create_connection((url.host, url.port), DEADLINE_SECONDS) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_full_queue_gives_429(strict):
    with contextlib.ExitStack() as stack:
        with strict.engine_paused():
            queued = [strict.send_without_waiting(CHAT, HELLO) for _ in range(3)]
            strict.wait_for_metric("num_requests_open", 3)
            response = strict.http.post(CHAT, json=HELLO)
            assert error_of(response, 429)["code"] == "rate_limit_exceeded"
            assert int(response.headers["retry-after"]) > 0
            assert strict.http.get("/health").status_code == 200
        for connection in queued:
            assert stack.enter_context(contextlib.closing(connection)).getresponse().status == 200


@pytest.mark.parametrize("path", ["/stall", "/drip"])
def test_a_slow_url_runs_into_the_deadline(strict, image_host, path):
    error = error_of(strict.ask(url_part(image_host.url + path)), 400)
    assert "--fetch-timeout" in error["message"]


def test_a_client_that_stops_reading_loses_its_place(strict):
    with contextlib.closing(strict.send_without_waiting(CHAT, FLOOD)) as connection:
        response = connection.getresponse()
        assert strict.http.post(CHAT, json=HELLO).status_code == 200
        strict.wait_until_idle()
        with pytest.raises(ConnectionResetError):
            response.read()


def test_a_client_that_falls_far_behind_is_told_so(server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with contextlib.closing(server.send_without_waiting(CHAT, FLOOD)) as connection:
        response = connection.getresponse()
        server.wait_for_metric("request_success_total", aborted + 4, finished_reason="abort")
        assert server.http.post(CHAT, json=HELLO).status_code == 200
        *chunks, last = stream_events(response.read().decode())
    assert "--max-unread-chunks" in last["error"]["message"]
    assert len(chunks) > 500
