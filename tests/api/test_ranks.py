"""Tensor parallelism, with real processes."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from mmserve import LLM, SamplingParams
from mmserve.config import ConfigError
from support.harness import ONE_TILE, SMOLVLM, TREE, Harness
from support.images import photo, user_turn
from support.server import (
    CHAT,
    DEADLINE_SECONDS,
    MMSERVE,
    Server,
    image_part,
    running_server,
    wait_until_gone,
)

SMALL_POOL = ("--max-total-tokens", 4096)
ENDLESS = {"messages": [user_turn("hello")], "ignore_eos": True, "n": 4}
SAMPLED = {"temperature": 0.6, "seed": 3, "logprobs": True, "top_logprobs": 2}


def rank_pids(log):
    return {int(rank): int(pid) for rank, pid in re.findall(r"rank (\d) pid (\d+)", log)}


def decoder_bytes(log):
    return [int(size) for size in re.findall(r"(\d+) in the decoder", log)]


def test_one_two_and_four_ranks_give_the_same_bits(checkpoint, trained_head, capfd):
    pictures = [photo("cat", (84, 56)), photo("rocket", (60, 120)), photo("coffee", (56, 56))]
    chats = [[user_turn(*pictures, "describe")], [user_turn("a story")], [user_turn(pictures[1])]]
    chats.append([user_turn(photo("cat", (560, 600)), pictures[0])])  # encoded in slices
    params = [
        SamplingParams(max_tokens=24, n=2, **SAMPLED),
        SamplingParams(max_tokens=24, frequency_penalty=0.5, **SAMPLED),
        SamplingParams(structured_outputs={"regex": "[ a-z]{30}"}, **SAMPLED),
        SamplingParams(max_tokens=4, **SAMPLED),
    ]
    answers, held = {}, {}
    for size in (1, 2, 4):
        options = {"draft": str(trained_head), "max_total_tokens": 1024, **TREE}
        with LLM(checkpoint("qwen2_vl"), tp=size, **options) as llm:
            outputs = [choice for result in llm.chat(chats, params) for choice in result.outputs]
        answers[size] = [(choice.tokens, choice.usage.steps) for choice in outputs]
        held[size] = decoder_bytes(capfd.readouterr().err)
        assert sum(choice.usage.accepted_draft_tokens for choice in outputs)
    assert answers[1] == answers[2] == answers[4]
    whole = Harness(checkpoint("qwen2_vl")).model.weight_bytes["decoder"]
    for size in (2, 4):
        # Panels are padded, and KV heads repeated, which counts for much in so small a model.
        assert len(held[size]) == size and max(held[size]) < 1.5 * whole / size


@pytest.mark.real_weights
def test_smolvlm_with_its_head_on_two_ranks():
    message, alone = user_turn(photo("coffee"), "Describe this image."), Harness(SMOLVLM)
    expected = alone.answer(alone.request(message, ONE_TILE, max_tokens=24, **SAMPLED))
    with LLM(SMOLVLM, tensor_parallel_size=2, mm_processor_kwargs=ONE_TILE, **TREE) as llm:
        (result,) = llm.chat([message], SamplingParams(max_tokens=24, **SAMPLED))
    assert result.outputs[0].tokens == expected.tokens
    assert result.outputs[0].usage.accepted_draft_tokens


def test_unseeded_requests_with_hang_ups_all_end(checkpoint, trained_head, tmp_path):
    # Python imports this file in every process as it starts.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, random, sys\n"
        "if any('mmserve.engine' in word for word in sys.orig_argv):\n"
        "    import numpy, torch\n"
        "    for seed in (random.seed, numpy.random.seed, torch.manual_seed): seed(os.getpid())\n"
    )
    flags = "--tp", 2, "--draft", trained_head, "--draft-tokens", 8, *SMALL_POOL
    env = {"PYTHONPATH": str(tmp_path)}
    with running_server(checkpoint("qwen2_vl"), *flags, env=env) as server, server.left_healthy():

        def send(number):
            draw = random.Random(number)
            parts = [image_part(56 + number, 56)] * (number % 5 == 0) + ["a story"]
            body = {"messages": [user_turn(*parts)], "temperature": 0.6}
            if number % 4:
                response = server.http.post(CHAT, json=body | {"max_tokens": draw.randint(1, 20)})
                return response.json()["choices"][0]["finish_reason"]
            endless = body | {"stream": True, "ignore_eos": True}
            with server.http.stream("POST", CHAT, json=endless) as response:
                next(response.iter_lines())
            return "hung up"

        with ThreadPoolExecutor(32) as pool:
            ends = list(pool.map(send, range(200)))
        assert ends.count("hung up") == 50 and set(ends) <= {"stop", "length", "hung up"}
        assert server.http.post("/flush_cache").status_code == 200
        for pid in rank_pids(server.log).values():
            addresses = {
                connection.laddr.ip for connection in psutil.Process(pid).net_connections()
            }
            assert addresses == {"127.0.0.1"}


def lose_a_rank(server, rank, how):
    children = psutil.Process(server.process.pid).children(recursive=True)
    waiting = server.send_without_waiting(CHAT, ENDLESS)
    server.wait_for_metric("num_requests_running", 4)
    os.kill(rank_pids(server.log)[rank], getattr(signal, how))
    response = waiting.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (500, "engine_error")
    with contextlib.suppress(httpx.TransportError):  # it may have stopped listening by now
        assert server.http.get("/health").status_code == 503
    assert server.process.wait(DEADLINE_SECONDS) == 1
    wait_until_gone(children)


def test_a_lost_rank_ends_everything(checkpoint):
    cases = [(1, "SIGSTOP", 8), (0, "SIGSTOP", 8), (1, "SIGKILL", 3600)]
    # Each server starts while the one before waits for its time-out.
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as servers:
        losses = []
        for rank, how, timeout in cases:
            flags = "--tensor-parallel-size", 2, "--rank-timeout", timeout, *SMALL_POOL
            server = servers.enter_context(running_server(checkpoint("llama"), *flags))
            losses.append(pool.submit(lose_a_rank, server, rank, how))
        for loss in losses:
            loss.result()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_out_of_memory_ends_everything_with_the_cause(checkpoint, tmp_path, rank):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        f"if 'mmserve.engine.{['process', 'worker'][rank]}' in sys.orig_argv:\n"
        "    import torch\n"
        "    from mmserve.runner.runner import Runner\n"
        "    def fail(*_): raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "    Runner._forward_decode = fail\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    with running_server(checkpoint("llama"), "--tp", 2, *SMALL_POOL, env=env) as server:
        assert server.http.post(CHAT, json=ENDLESS).status_code == 500
        assert server.process.wait(DEADLINE_SECONDS) == 1
        assert f"rank {rank} stops: CUDA out of memory" in server.log


def test_two_torchrun_nodes(checkpoint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    serve = [MMSERVE, "serve", checkpoint("llama"), "--tp=2", "--port=0", *SMALL_POOL]
    with (tmp_path / "log").open("w") as log:
        nodes = [
            subprocess.Popen(
                [*torchrun, f"--node-rank={node}", *map(str, serve)],
                stdout=log,
                stderr=log,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            )
            for node in (0, 1)
        ]
    try:
        server, alone = Server(nodes[0], tmp_path / "log"), Harness(checkpoint("llama"))
        with server.http, server.openai:
            _, (choice,) = server.answer("hello", max_tokens=8)
        expected = alone.answer(alone.request(user_turn("hello"), max_tokens=8))
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert logprobs == [token.logprob for token in expected.tokens]
        ranks = [psutil.Process(pid) for pid in rank_pids(server.log).values()]
        assert ranks[0] != ranks[1]
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait(DEADLINE_SECONDS)
    wait_until_gone(ranks)


def test_more_ranks_than_heads_are_refused(checkpoint):
    with pytest.raises(ConfigError, match="cannot be spread over 64 ranks"):
        LLM(checkpoint("llama"), tp=64)
