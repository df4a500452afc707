"""Adapters over HTTP, and the routes that load them, pause, and reload weights."""

import contextlib
import json
import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from mmserve.api.admin_routes import MAX_BODY_BYTES, MAX_OPEN_CALLS
from mmserve.api.cli import build_parser, main, read_options
from mmserve.api.options import ServerOptions
from mmserve.config import ConfigError, EngineOptions
from support.adapters import write_adapter
from support.harness import Harness
from support.images import user_turn
from support.next_round import next_round, without_a_tower_tensor
from support.server import CHAT, DEADLINE_SECONDS, error_of, running_server, stream_events, wait_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
RELOAD = "/update_weights_from_disk"
POSTS = (LOAD, UNLOAD, RELOAD, "/pause", "/resume")
MAX_OPEN = 4
MESSAGE = user_turn("a cat " * 20)
BODY = {"messages": [MESSAGE], "max_tokens": 8, "temperature": 0, "logprobs": True}


@pytest.fixture(scope="module")
def qwen(checkpoint):
    return checkpoint("qwen2_vl")


@pytest.fixture(scope="module")
def adapters(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [str(write_adapter(qwen, folder / str(seed), seed=seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def trained(qwen, tmp_path_factory):
    return next_round(qwen, tmp_path_factory.mktemp("rounds") / "trained")


@pytest.fixture(scope="module")
def admin_server(qwen, adapters):
    flags = ("--served-model-name", "base", "--max-total-tokens", 8192, "--device", "cpu")
    flags += ("--enable-lora", "--lora-modules", f"org/first={adapters[0]}")
    flags += ("--enable-admin-routes", "--max-loaded-adapters", 2, "--max-open-requests", MAX_OPEN)
    flags += ("--drain-timeout", 0)
    with running_server(qwen, *flags, env={"MMSERVE_API_KEY": "secret"}) as server:
        yield server


@pytest.fixture
def server(admin_server):
    with admin_server.left_healthy():
        yield admin_server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def logprobs_of(answer):
    return [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]]


def answer(server, model="base"):
    return logprobs_of(post(server, CHAT, **BODY, model=model))


def read(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


def is_paused(server):
    return server.http.get("/is_paused").json()["is_paused"]


def parse(*flags):
    return build_parser().parse_args(["serve", "org/model", "--enable-lora", *flags])


def test_openapi_describes_the_admin_routes(server):
    document = server.http.get("/openapi.json").json()
    body = document["paths"]["/v1/load_lora_adapter"]["post"]["requestBody"]
    name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert document["components"]["schemas"][name]["required"] == ["lora_name", "lora_path"]


def test_both_forms_of_lora_modules():
    entry = json.dumps({"name": "b", "path": "org/b", "base_model_name": "org/model"})
    args = parse("--lora-modules", "a=/lr=3", entry, "--lora-modules", "c=./c")
    modules = {"a": "/lr=3", "b": "org/b", "c": "./c"}
    assert read_options(EngineOptions, args).lora_modules == modules


@pytest.mark.parametrize(
    "values",
    [["a=x", "a=y"], ["a"], ["=x"], ["{"], ['{"name": "a"}'], ['{"name":"a","path":"x","r":8}']],
)
def test_bad_lora_modules(values, capsys):
    with pytest.raises(SystemExit):
        parse("--lora-modules", *values)
    assert "argument --lora-modules:" in capsys.readouterr().err


def test_training_has_no_lora_flags(capsys):
    with pytest.raises(SystemExit):
        main(["draft", "train", "--help"])
    shown = capsys.readouterr().out
    assert "--max-num-seqs" in shown and "lora" not in shown


def test_the_routes_need_the_flag(shared_server):
    for response in (*map(shared_server.http.post, POSTS), shared_server.http.get("/is_paused")):
        error_of(response, 404)


def test_the_routes_need_the_key(server):
    with pytest.raises(ConfigError, match="needs an API key"):
        ServerOptions(enable_admin_routes=True)
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for response in (*map(stranger.post, POSTS), stranger.get("/is_paused")):
            error_of(response, 401)
            server.wait_for_log(rf"id={response.headers['x-request-id']} .* status=401 ")


def test_the_model_picks_the_adapter(server, adapters):
    client = server.openai
    base, first = client.models.list().data
    assert (base.id, base.parent) == ("base", None)
    assert (first.id, first.parent, first.root) == ("org/first", "base", adapters[0])
    assert client.models.retrieve("org/first") == first
    assert answer(server) != answer(server, "org/first") == answer(server, "org/first/")

    chunks = client.chat.completions.create(model="org/first", stream=True, **BODY)
    assert {chunk.model for chunk in chunks} == {"org/first"}
    server.wait_for_log(f"id={chunks.response.headers['x-request-id']} .* model=org/first ")
    texts = {"prompt": ["a cat", "a cat"], "temperature": 0, "logprobs": 0}
    plain, adapted = (post(server, "/v1/completions", model=m.id, **texts) for m in (base, first))
    assert (plain["model"], adapted["model"]) == ("base", "org/first")
    logprobs = [choice["logprobs"] for choice in plain["choices"] + adapted["choices"]]
    assert logprobs[0] == logprobs[1] != logprobs[2] == logprobs[3]
    assert post(server, "/tokenize", model="org/first", prompt="a cat")["count"]


def test_loading_replacing_and_unloading(server, adapters):
    first = answer(server, "org/first")
    post(server, LOAD, lora_name="second", lora_path=adapters[1])
    assert answer(server, "second") not in (first, answer(server))
    again = {"lora_name": "second", "lora_path": adapters[0]}
    assert "load_inplace" in error_of(server.http.post(LOAD, json=again), 400)["message"]
    third = server.http.post(LOAD, json=again | {"lora_name": "third"})
    assert "--max-loaded-adapters" in error_of(third, 400)["message"]
    post(server, LOAD, **again, load_inplace=True)
    assert answer(server, "second") == first
    error_of(server.http.post(LOAD, json=again | {"lora_path": "/", "load_inplace": True}), 400)
    assert answer(server, "second") == first

    post(server, UNLOAD, lora_name="second")
    assert [model.id for model in server.openai.models.list()] == ["base", "org/first"]
    with pytest.raises(openai.NotFoundError):
        server.openai.chat.completions.create(model="second", **BODY)
    error_of(server.http.post(UNLOAD, json={"lora_name": "second"}), 404)


def test_bad_calls_change_nothing(server, adapters, tmp_path):
    good = {"lora_name": "new", "lora_path": adapters[0]}
    for path, body, problem in (
        (LOAD, {"lora_name": "new"}, "lora_path"),
        (LOAD, good | {"lora_name": 3}, "lora_name"),
        (LOAD, good | {"lora_name": "a\nb"}, "printable"),
        (LOAD, good | {"lora_name": "base"}, "base model's name"),
        (LOAD, good | {"lora_path": str(tmp_path)}, "adapter_config.json"),
        (LOAD, good | {"lora_path": "/" + "a" * 5000}, "too long"),
        (LOAD, good | {"lora_path": "/a\0b"}, "cannot load"),
        (LOAD, [good], "JSON object"),
        (RELOAD, {"model_path": ""}, "model_path"),
        (RELOAD, {"model_path": str(tmp_path)}, "config.json"),
        (RELOAD, {"model_path": str(tmp_path), "is_async": True}, "is_async"),
        ("/pause?mode=keep", {}, "mix two sets"),
        ("/pause", {"mode": "soon"}, "wait or abort"),
        ("/pause?clear_cache=maybe", {}, "true or false"),
        ("/pause?mode=abort&wait_for_inflight_requests=true", {}, "contradicts"),
        ("/pause?mod=abort", {}, "unknown query parameter"),
        ("/resume", {"mode": "wait"}, "mode"),
    ):
        assert problem in error_of(server.http.post(path, json=body), 400)["message"], body
    error_of(server.http.post(RELOAD, json={"model_path": "/" * MAX_BODY_BYTES}), 413)
    assert not is_paused(server) and len(server.openai.models.list().data) == 2


def test_a_full_server_reloads_and_resumes(server, qwen, trained, tmp_path):
    harness = Harness(trained)
    fresh = harness.answer(harness.request(MESSAGE, max_tokens=8))
    old, old_adapted = answer(server), answer(server, "org/first")
    assert server.http.post("/pause?mode=wait&clear_cache=true").json() == {"status": "paused"}
    bodies = BODY, BODY | {"model": "org/first"}, BODY, BODY | {"stream": True}
    held, adapted, *gone = (server.send_without_waiting(CHAT, body) for body in bodies)
    server.wait_for_metric("num_requests_waiting", MAX_OPEN)
    error_of(server.ask("hi"), 429)
    assert server.http.get("/health").status_code == 200
    assert post(server, RELOAD, model_path=str(trained))["weight_version"] == 1
    assert is_paused(server)
    for connection in gone:
        connection.close()
    server.wait_for_metric("num_requests_waiting", 2)
    assert server.http.post("/resume").json() == {"status": "resumed"}
    new = logprobs_of(read(held)[1])
    assert new == [token.logprob for token in fresh.tokens] != old
    assert logprobs_of(read(adapted)[1]) not in (new, old_adapted)

    damaged = without_a_tower_tensor(qwen, tmp_path / "damaged")
    error_of(server.http.post(RELOAD, json={"model_path": str(damaged)}), 400)
    card = server.openai.models.retrieve("base")
    assert (card.root, card.weight_version) == (str(trained), 1)
    assert not is_paused(server) and answer(server) == new
    post(server, RELOAD, model_path=str(qwen))
    assert (answer(server), answer(server, "org/first")) == (old, old_adapted)


def test_answers_under_way_never_mix_weights(server, qwen, trained):
    body = BODY | {"max_tokens": 40, "ignore_eos": True}

    def ask():
        return tuple(logprobs_of(post(server, CHAT, **body)))

    def keep_asking():
        answers = {ask()}
        while not done.is_set():
            answers.add(ask())
        return answers

    alone, done = [], threading.Event()
    with ThreadPoolExecutor() as threads:
        client = threads.submit(keep_asking)
        try:
            for folder in trained, qwen:
                wait_for(lambda: server.metric("num_requests_running"), "an answer to run")
                post(server, RELOAD, model_path=str(folder))
                alone.append(ask())
        finally:
            done.set()
    assert alone[0] != alone[1]
    assert client.result() <= set(alone)


def test_the_fingerprint_follows_the_weights_and_the_adapter(server, qwen, trained, adapters):
    def fingerprint(model="base"):
        return post(server, CHAT, **BODY, model=model)["system_fingerprint"]

    base, first = fingerprint(), fingerprint("org/first")
    server.wait_for_log(f"The system fingerprint is {base}\n")
    post(server, LOAD, lora_name="other", lora_path=adapters[0])
    assert fingerprint("other") == first
    post(server, LOAD, lora_name="other", lora_path=adapters[1], load_inplace=True)
    other = fingerprint("other")
    post(server, UNLOAD, lora_name="other")

    # A held request gets the new weights.
    post(server, "/pause")
    bodies = BODY, BODY | {"stream": True}
    whole, stream = (server.send_without_waiting(CHAT, body) for body in bodies)
    server.wait_for_metric("num_requests_waiting", 2)
    post(server, RELOAD, model_path=str(trained))
    post(server, "/resume")
    new, new_first = fingerprint(), fingerprint("org/first")
    with contextlib.closing(stream):
        answers = [read(whole)[1], *stream_events(stream.getresponse().read().decode())]
    post(server, RELOAD, model_path=str(qwen))

    assert (fingerprint(), fingerprint("org/first")) == (base, first)
    assert {answer["system_fingerprint"] for answer in answers} == {new}
    assert len({base, first, other, new, new_first}) == 5


def test_a_pause_can_abort(server):
    endless = {"messages": [MESSAGE], "ignore_eos": True, "n": 8, "stream": True}
    with server.http.stream("POST", CHAT, json=endless) as response:
        lines = response.iter_lines()
        first = next(lines)
        post(server, "/pause?mode=abort")
        last = stream_events("\n".join([first, *lines, ""]))[-1]
    post(server, "/resume")
    assert "pause" in last["error"]["message"] and last["error"]["type"] == "server_error"


def test_sigterm_ends_held_requests_and_waiting_calls(admin_server):
    """This test is last, since it stops the server."""
    server = admin_server
    post(server, "/pause")
    held = server.send_without_waiting(CHAT, BODY)
    server.wait_for_metric("num_requests_waiting", 1)
    with server.engine_paused():  # as busy as during a long reload
        calls = [server.send_without_waiting("/pause", {}) for _ in range(MAX_OPEN_CALLS + 1)]
        assert select.select([call.sock for call in calls], [], [], DEADLINE_SECONDS)[0]
        assert server.http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGTERM)
        statuses = [read(connection)[0] for connection in (held, *calls)]
        assert server.process.wait() == 0
    assert sorted(statuses) == [429] + [503] * (1 + MAX_OPEN_CALLS)
    assert "Traceback" not in server.log
