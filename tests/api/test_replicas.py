"""Two replicas on a private Ray, as real processes."""

import contextlib
import importlib.util
import ipaddress
import json
import os
import re
import shutil
import signal
import tempfile
from collections import defaultdict
from pathlib import Path

import httpx
import psutil
import pytest

from support.adapters import write_adapter
from support.images import user_turn
from support.next_round import next_round, without_a_tower_tensor
from support.server import CHAT, error_of, image_part, running_server, stream_events, wait_for

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs mmserve[ray]")

EXAMPLE = Path(__file__).parents[2] / "examples" / "replicas.toml"
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def cluster(checkpoint):
    flags = ("--replicas", 2, "--replica-config", EXAMPLE, "--device", "cpu")
    flags += ("--max-total-tokens", 8192, "--max-open-requests", 12, "--chat-template", "qwen2-vl")
    flags += ("--enable-lora", "--enable-admin-routes")
    # Not under pytest's folder, whose path is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("mmserve.py").write_text("raise ImportError('this is the working directory')")
        env = {"MMSERVE_API_KEY": "secret", "RAY_TMPDIR": folder}
        with running_server(checkpoint("qwen2_vl"), *flags, env=env) as server:
            yield server
            children = psutil.Process(server.process.pid).children(recursive=True)
        assert server.process.returncode == 0
        wait_for(lambda: not any(map(is_alive, children)), "every process to end")


@pytest.fixture
def server(cluster):
    wait_for(lambda: len(replicas(cluster)) == 2, "two replicas")
    yield cluster
    cluster.wait_until_idle()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def replicas(server):
    """Each living replica's process and its engine's."""
    pairs = []
    for pids in re.findall(r"Replica pid (\d+) is up, with engine pid (\d+)", server.log):
        with contextlib.suppress(psutil.NoSuchProcess):
            pairs.append([psutil.Process(int(pid)) for pid in pids])
    return [pair for pair in pairs if all(map(is_alive, pair))]


@contextlib.contextmanager
def paused(*engines):
    for engine in engines:
        engine.suspend()
    try:
        yield
    finally:
        for engine in engines:
            engine.resume()


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def assembled(text):
    """All that a stream says, without its grouping into chunks."""
    *chunks, last = stream_events(text)
    assert "error" not in last
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1
    choices = defaultdict(lambda: {"content": "", "logprobs": [], "roles": 0, "reasons": []})
    for (part,) in (chunk["choices"] for chunk in chunks):
        choice = choices[part["index"]]
        choice["content"] += part["delta"]["content"]
        choice["logprobs"] += part["logprobs"]["content"]
        choice["roles"] += "role" in part["delta"]
        choice["reasons"] += filter(None, [part["finish_reason"]])
    return dict(choices), last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]


def test_every_socket_is_on_loopback(server):
    front = psutil.Process(server.process.pid)
    hosts = set()
    for process in (front, *front.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            # The process that would ask the clouds' metadata services.
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            ends = (end for one in process.net_connections() for end in (one.laddr, one.raddr))
            hosts |= {end.ip.removeprefix("::ffff:") for end in ends if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts


def test_key_and_limits_hold(server):
    error_of(httpx.post(server.url + CHAT, json={}, trust_env=False), 401)
    assert error_of(server.ask("hi", n=129), 400)["param"] == "n"
    assert error_of(server.ask("hi", max_tokens=10**6), 400)["param"] == "max_tokens"


def test_a_grammar_reaches_the_replica(server):
    response = server.ask("Pick.", structured_outputs={"choice": ["yes", "no"]}, max_tokens=8)
    assert response.json()["choices"][0]["message"]["content"] in ("yes", "no")


def test_a_replica_scores_with_the_bits_that_one_generated(server):
    fields = {"max_tokens": 9, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    (made,) = server.ask("hi", **fields).json()["choices"]
    ids = made["token_ids"]
    scored = server.ask("hi", max_tokens=0, prompt_logprobs=0, continue_token_ids=ids).json()
    entries = zip(ids, scored["prompt_logprobs"][-9:], strict=True)
    expected = [token["logprob"] for token in made["logprobs"]["content"]]
    assert [entry[str(i)]["logprob"] for i, entry in entries] == expected


def test_a_shared_image_or_prefix_finds_its_cache_until_the_flush(server):
    # By chance alone, all twelve would find theirs once in 4,096 runs.
    images = [image_part(224, 224, (number, 0, 0)) for number in range(6)]
    starts = [*images, *(f"{number} is a number. " * 30 for number in range(6))]
    for start in starts:
        assert cached_tokens(server.ask(start, "One?")) < 64
        assert cached_tokens(server.ask(start, "Another?")) >= 64
    server.http.post("/flush_cache").raise_for_status()
    for number, start in enumerate(starts):
        assert cached_tokens(server.ask(start, str(number))) < 64


def test_one_busy_prefix_spreads_and_hang_ups_reach_the_engines(server):
    engines = [engine for _, engine in replicas(server)]
    body = {"messages": [user_turn("Everyone asks this.")], "max_tokens": 1}
    for stopped in engines:
        # Whichever replica is held, the other gets some of the requests and ends them.
        done = server.metric("request_success_total", finished_reason="length")
        with paused(stopped):
            connections = [server.send_without_waiting(CHAT, body) for _ in range(12)]
            wait_for(
                lambda done=done: (
                    server.metric("request_success_total", finished_reason="length") > done
                ),
                "an answer from the other replica",
            )
        for connection in connections:
            with contextlib.closing(connection):
                assert connection.getresponse().status == 200

    server.wait_until_idle()
    tokens = server.metric("generation_tokens_total")
    with paused(*engines):
        connections = [server.send_without_waiting(CHAT, body | ENDLESS) for _ in range(12)]
        server.wait_for_metric("num_requests_open", 12)
        error_of(server.ask("hi"), 429)
    wait_for(lambda: server.metric("num_requests_running"), "the engines to run")
    for connection in connections:
        connection.close()
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == 12
    assert server.metric("generation_tokens_total") - tokens < 12 * ENDLESS["max_tokens"]


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_a_stream_outlives_its_replica(server, victim):
    body = {
        "messages": [user_turn(image_part(112, 112), "Describe it.")],
        "max_tokens": 400,
        "ignore_eos": True,
        "temperature": 0.6,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    idle = [(pair, pair[1].cpu_times().user) for pair in replicas(server)]
    undisturbed = assembled(server.http.post(CHAT, json=body | {"seed": 7}).text)
    (replica, engine), _ = max(idle, key=lambda was: was[0][1].cpu_times().user - was[1])

    log_start = len(server.log)
    with (
        server.http.stream("POST", CHAT, json=body | {"seed": 7}) as seeded,
        server.http.stream("POST", CHAT, json=body) as unseeded,
    ):
        streams = [response.iter_lines() for response in (seeded, unseeded)]
        heads = [[next(lines) for _ in range(20)] for lines in streams]
        assert json.loads(heads[0][0].removeprefix("data: "))["choices"]
        os.kill((replica if victim == "replica" else engine).pid, signal.SIGKILL)
        resumed, resumed_unseeded = (
            assembled("\n".join([*head, *lines, ""]))
            for head, lines in zip(heads, streams, strict=True)
        )
    assert server.log[log_start:].count("A request lost its replica") >= 2
    assert resumed == undisturbed
    assert [len(choice["logprobs"]) for choice in resumed_unseeded[0].values()] == [400, 400]
    assert server.http.get("/health").status_code == 200
    wait_for(lambda: not is_alive(replica) and not is_alive(engine), "both processes to end")
    wait_for(lambda: len(replicas(server)) == 2, "Ray to start another replica")


def test_adapters_and_new_weights_reach_every_replica_and_a_later_one(server, checkpoint, tmp_path):
    def post(path, **body):
        return server.http.post(path, json=body)

    def answers():
        """The prompts differ, so they are spread over both replicas."""
        return [server.answer(str(i), model=model) for model in (None, "mine") for i in range(12)]

    model = checkpoint("qwen2_vl")
    adapter, trained = write_adapter(model, tmp_path / "a"), next_round(model, tmp_path / "b")
    post("/v1/load_lora_adapter", lora_name="mine", lora_path=str(adapter)).raise_for_status()
    old = answers()
    assert all(base != adapted for base, adapted in zip(old[:12], old[12:], strict=True))
    damaged = without_a_tower_tensor(model, tmp_path / "c")
    error_of(post("/update_weights_from_disk", model_path=str(damaged)), 400)
    assert answers() == old

    post("/pause").raise_for_status()
    body = {"messages": [user_turn("0")], "max_tokens": 2, "temperature": 0, "logprobs": True}
    with contextlib.closing(server.send_without_waiting(CHAT, body)) as held:
        server.wait_for_metric("num_requests_waiting", 1)
        post("/update_weights_from_disk", model_path=str(trained)).raise_for_status()
        post("/resume").raise_for_status()
        choices = json.load(held.getresponse())["choices"]
    new = answers()
    assert choices == new[0][1]
    assert all(before != after for before, after in zip(old, new, strict=True))

    shutil.rmtree(adapter)
    for replica, _ in replicas(server):
        replica.kill()
        wait_for(lambda gone=replica: not is_alive(gone), "the replica to end")
    assert answers() == new
    wait_for(lambda: len(replicas(server)) == 2, "Ray to start two other replicas")
    assert answers() == new
    post("/update_weights_from_disk", model_path=str(model)).raise_for_status()
    assert answers() == old
