"""A real `mmserve serve` process on loopback, for black-box tests."""

import base64
import contextlib
import functools
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from support.images import encoded, user_turn

CHAT = "/v1/chat/completions"
MMSERVE = str(Path(sys.executable).with_name("mmserve"))
# Only a bound on hangs: nothing passes or fails by speed.
DEADLINE_SECONDS = 240


def wait_for(condition, what):
    """Polls until the condition gives a true value, and returns it."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def wait_until_gone(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_for(lambda: all(map(has_ended, processes)), "every child process to end")


def stream_events(text):
    """The JSON payloads of a whole event stream, whose framing is checked on the way."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == ("invalid_request_error" if status < 500 else "server_error")
    return error


def named_events(text):
    """Like `stream_events`, for the protocols that name each event and send no [DONE]."""
    *events, rest = text.split("\n\n")
    payloads = [json.loads(event.partition("\ndata: ")[2]) for event in events]
    assert [event.split("\n")[0] for event in events] == [f"event: {p['type']}" for p in payloads]
    assert rest == ""
    return payloads


def anthropic_error_of(response, status):
    assert response.status_code == status, response.text
    body = response.json()
    assert body["type"] == "error" and body["error"].keys() == {"type", "message"}
    return body["error"]


def url_part(source, **options):
    """`source` is a URL, or the bytes of a file to put in a data URL."""
    if isinstance(source, bytes):
        source = "data:image/png;base64," + base64.b64encode(source).decode()
    return {"type": "image_url", "image_url": {"url": source, **options}}


def image_part(width, height, colour="red"):
    return url_part(encoded(Image.new("RGB", (width, height), colour)))


class Server:
    """Has `http` (httpx), `openai` (the SDK), `url`, `model`, `process` and `engine_pid`."""

    def __init__(self, process, log_path, api_key=None):
        self.process = process
        self._log_path = log_path
        self.model, self.url = self.wait_for_log(r"Ready: serving (.+) at (http://\S+)\n").groups()
        self.engine_pid = int(self.wait_for_log(r"Engine pid (\d+)")[1])
        self._api_key = api_key or "unused"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # trust_env=False keeps a proxy named in the environment away from loopback.
        self.http = httpx.Client(
            base_url=self.url,
            headers=self._headers,
            timeout=DEADLINE_SECONDS,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self._api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @functools.cached_property
    def anthropic(self):
        """Anthropic's SDK, which checks each answer against its types."""
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url,
            api_key=self._api_key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def search():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_exited, f"the server exited:\n{self.log}"
            return match

        return wait_for(search, f"{pattern!r} in the log")

    def ask(self, *items, **fields):
        """Sends one user turn of strings and parts, for a short greedy answer."""
        body = {"messages": [user_turn(*items)], "max_tokens": 2, "temperature": 0}
        return self.http.post(CHAT, json=body | fields)

    def answer(self, *items, **fields):
        """What two requests that are the same must agree on."""
        response = self.ask(*items, logprobs=True, **fields)
        assert response.status_code == 200, response.text
        return response.json()["usage"]["prompt_tokens"], response.json()["choices"]

    def send_without_waiting(self, path, body, headers=None):
        """Returns the connection, which the caller reads from or closes. Bytes go as they are."""
        url = httpx.URL(self.url)
        connection = http.client.HTTPConnection(url.host, url.port, timeout=DEADLINE_SECONDS)
        content = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, content, self._headers | (headers or {}))
        return connection

    @contextlib.contextmanager
    def engine_paused(self):
        """Holds the engine still, so that a test need not race it."""
        os.kill(self.engine_pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.engine_pid, signal.SIGCONT)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples()
            if sample.name == f"mmserve:{name}" and labels.items() <= sample.labels.items()
        )
        return value

    def wait_for_metric(self, name, value, **labels):
        wait_for(lambda: self.metric(name, **labels) == value, f"{name} to be {value}")

    def wait_until_idle(self):
        for gauge in ("open", "waiting", "running"):
            self.wait_for_metric(f"num_requests_{gauge}", 0)
        self.wait_for_metric("kv_cache_usage_perc", 0)

    @contextlib.contextmanager
    def left_healthy(self):
        """Afterwards the gauges return to idle, a plain request works, and nothing crashed."""
        start = len(self.log)
        yield self
        self.wait_until_idle()
        response = self.http.post("/v1/completions", json={"prompt": "hi", "max_tokens": 1})
        assert response.status_code == 200
        assert "Traceback" not in self.log[start:]


@contextlib.contextmanager
def server_process(model, *flags, env=None):
    """Starts a server on a free port without waiting for it. Yields it and its log's path."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [MMSERVE, "serve", str(model), "--port", "0", *map(str, flags)],
            stdout=log,
            stderr=log,
            env={k: v for k, v in os.environ.items() if k != "MMSERVE_API_KEY"} | (env or {}),
            start_new_session=True,
        )
        try:
            yield process, Path(log.name)
        finally:
            process.send_signal(signal.SIGINT)  # which does not wait for open requests
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise


@contextlib.contextmanager
def running_server(model, *flags, env=None):
    """Yields a ready Server, and stops it afterwards. `env` adds to the environment."""
    with server_process(model, *flags, env=env) as (process, log_path):
        server = Server(process, log_path, (env or {}).get("MMSERVE_API_KEY"))
        with server.http, server.openai:
            yield server
