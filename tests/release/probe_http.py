"""Observes a running server. The recorder and the tests share these probes."""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from release.shapes import shape_of
from support.server import named_events, running_server

MODEL_NAME, API_KEY = "org/tiny", "test-key"
CHAT_TEMPLATE = Path(__file__).with_name("chat_template.jinja")


def probed_server(model):
    flags = ["--served-model-name", MODEL_NAME, "--chat-template", CHAT_TEMPLATE]
    flags += ["--device", "cpu", "--max-total-tokens", 4096, "--max-body-bytes", 20_000]
    # A fixed draft length makes the speculation counters rise on any machine.
    flags += ["--draft", "ngram", "--draft-steps", 2]
    return running_server(model, *flags, env={"MMSERVE_API_KEY": API_KEY})


def observe_response(server, request):
    """`request` holds the arguments of httpx's `request`, and may ask for a padded body.

    With "after", that request is sent first, and its answer's id fills the `{id}` in the URL.
    """
    arguments = dict(request)
    if earlier := arguments.pop("after", None):
        arguments["url"] = request["url"].format(id=server.http.request(**earlier).json()["id"])
    if padding := arguments.pop("padding", 0):
        arguments["content"] = b" " * padding
    response = server.http.request(**arguments)
    media_type = response.headers["content-type"].partition(";")[0]
    observed = {"status": response.status_code, "media_type": media_type}
    if media_type == "application/json":
        observed["shape"] = shape_of(response.json())
    elif media_type == "text/event-stream" and response.text.startswith("event: "):
        observed["shape"] = {e["type"]: shape_of(e) for e in named_events(response.text)}
    elif media_type == "text/event-stream":
        *events, last = response.text.removesuffix("\n\n").split("\n\n")
        observed["shape"] = shape_of([json.loads(e.removeprefix("data: ")) for e in events])
        observed["last_event"] = last
    return observed


def observe_field(server, url, body, name, example):
    """A server ignores unknown fields, so a 200 alone does not show that a field exists.

    A field also has to change the answer, and to be named in the error for an invalid value.
    """
    body = body | example.get("beside", {})
    without = server.http.post(url, json={k: v for k, v in body.items() if k != name})
    valid = server.http.post(url, json=body | {name: example["value"]})
    invalid = server.http.post(url, json=body | {name: [[[]]]})
    observed = {"status": valid.status_code}
    if invalid.status_code == 400 and (invalid.json()["error"]["param"] or "").startswith(name):
        observed["is_validated"] = True
    if _answer(valid) != _answer(without):
        observed["changes_the_answer"] = True
    return observed


def observe_metrics(server):
    observed = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        samples = {}
        for sample in family.samples:
            reason = sample.labels.get("finished_reason")
            entry = samples.setdefault(f"{sample.name} {reason or ''}".strip(), {})
            entry["labels"] = dict.fromkeys(sample.labels, True)
            # A gauge's value depends on the moment of the scrape.
            if family.type != "gauge" and sample.value > 0:
                entry["has_counted"] = True
        observed[family.name] = {"type": family.type, "samples": samples}
    return observed


def _answer(response):
    """The part of a response that repeats when the same request is sent again."""
    if response.headers["content-type"].startswith("text/event-stream"):
        return ["stream", "usage" in response.text]
    body = response.json()
    if "choices" not in body:
        return body
    for choice in body["choices"]:
        for call in choice.get("message", {}).get("tool_calls", []):
            del call["id"]
    return body["choices"], body["usage"]["prompt_tokens"]
