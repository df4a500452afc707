"""Starts a server on loopback with a small KV pool, and sends it thousands of mixed requests.

It fails unless each request ends exactly once and within its token limit, every KV page is freed,
memory levels off, and a sample of the requests gives the same answers when sent alone. It prints
each stage's slowest request, to tell a stall from a slow machine.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.images import user_turn
from support.server import CHAT, error_of, image_part, running_server, stream_events, url_part

POOL_TOKENS = 1024
NUM_STAGES = 10
MAX_GROWTH = 0.02  # The allowed growth of resident memory over the second half.
KINDS = {
    "text": 25,
    "image": 25,
    "grammar": 15,
    "tool": 5,
    "bad": 15,
    "disconnect": 12,
    "truncated": 3,
}
BAD_FIELDS = [
    {"structured_outputs": {"json": {"type": "float"}}},
    {"structured_outputs": {"regex": "("}},
    {"messages": [user_turn(url_part(b"no image"))]},
    {"messages": [{"role": "nobody"}]},
    {"max_tokens": POOL_TOKENS},
    {"temperature": -1},
]


def make_request(seed):
    rng = random.Random(seed)
    (kind,) = rng.choices(list(KINDS), KINDS.values())
    parts = [" ".join(rng.choices(["describe", "the", "red", "cat"], k=rng.randint(1, 40)))]
    if kind == "image" or rng.random() < 0.2:
        colour = tuple(rng.randbytes(3))
        parts.append(image_part(rng.randint(28, 200), rng.randint(28, 200), colour))
        parts[-1]["image_url"]["detail"] = "low"
    body = {
        "messages": [user_turn(*parts)],
        "max_tokens": rng.randint(1, 60),
        "n": rng.choice([1, 1, 1, 3]),
        "temperature": rng.choice([0, 1]),
        "seed": rng.getrandbits(32),
        "stop": rng.choice([None, None, " the"]),
        "logprobs": True,
        "stream": kind == "disconnect" or rng.random() < 0.5,
    }
    schema = {"type": "object", "properties": {f"a{rng.randrange(50)}": {"type": "boolean"}}}
    if kind == "grammar" or (kind == "disconnect" and rng.random() < 0.3):
        regex = f"[a-z]{{{rng.randint(1, 30)}}}"
        formats = [{"json": schema}, {"json_object": True}, {"regex": regex}]
        body |= {"structured_outputs": rng.choice(formats), "stop": None}
    elif kind == "tool":
        tool = {"type": "function", "function": {"name": "look", "parameters": schema}}
        body |= {"tools": [tool], "tool_choice": "required", "stop": None}
    elif kind == "bad":
        body |= rng.choice(BAD_FIELDS)
    return kind, body


def send(server, seed):
    """Returns the request's kind, how many choices reached the engine, and its answer's hash."""
    kind, body = make_request(seed)
    if kind == "truncated":
        server.send_without_waiting(CHAT, b'{"messages": [', {"Content-Length": 1000}).close()
        return kind, 0, None
    if kind == "disconnect":
        with contextlib.closing(server.send_without_waiting(CHAT, body)) as connection:
            response = connection.getresponse()
            assert response.status == 200, (seed, response.read())
            response.read(body["seed"] % 3 * 1000)  # Disconnect while queued, or mid-answer.
        return kind, body["n"], None
    response = server.http.post(CHAT, json=body)
    if kind == "bad":
        error_of(response, 400)
        return kind, 0, None

    assert response.status_code == 200, (seed, response.text)
    events = stream_events(response.text) if body["stream"] else [response.json()]
    answer = []
    for index in range(body["n"]):
        pieces = [c for event in events for c in event["choices"] if c["index"] == index]
        has_ended = [piece["finish_reason"] is not None for piece in pieces]
        assert has_ended == [False] * (len(pieces) - 1) + [True], f"{seed} did not end exactly once"
        answer.append([entry for piece in pieces for entry in piece["logprobs"]["content"]])
        assert 0 < len(answer[-1]) <= body["max_tokens"], f"{seed} exceeded its limit"
    return kind, body["n"], hash(json.dumps(answer))


def resident_mib(server):
    parent = psutil.Process(server.process.pid)
    return sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True))) / 2**20


def soak(server, seeds, concurrency):
    started, results, memory = time.monotonic(), {}, []

    def timed_send(seed):
        sent = time.monotonic()
        results[seed] = send(server, seed)
        return time.monotonic() - sent, seed

    with ThreadPoolExecutor(concurrency) as pool:
        for stage in range(NUM_STAGES):
            seconds, slowest = max(pool.map(timed_send, seeds[stage::NUM_STAGES]))
            server.wait_until_idle()
            memory.append(resident_mib(server))
            print(
                f"{time.monotonic() - started:.0f} s: {len(results)} requests, "
                f"{memory[-1]:.0f} MiB, no page held; the slowest took {seconds:.1f} s ({slowest})",
                flush=True,
            )
    kinds = Counter(kind for kind, _, _ in results.values())
    print(f"{time.monotonic() - started:.0f} s for {dict(kinds)}")

    reasons = ("stop", "length", "abort")
    ended = {r: int(server.metric("request_success_total", finished_reason=r)) for r in reasons}
    admitted = sum(count for _, count, _ in results.values())
    preemptions = server.metric("num_preemptions_total")
    print(f"{admitted} choices admitted, ended as {ended}; {preemptions:.0f} preemptions")
    assert sum(ended.values()) == admitted
    assert preemptions, "nothing was preempted: raise --concurrency"

    whole_pool = {"prompt": [5] * (POOL_TOKENS - 8), "max_tokens": 8, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=whole_pool).status_code == 200
    sample = [seed for seed in seeds if results[seed][2] is not None][::25]
    changed = [seed for seed in sample if send(server, seed) != results[seed]]
    assert not changed, f"these answer differently when alone: {changed}"
    growth = memory[-1] / memory[NUM_STAGES // 2 - 1] - 1
    print(f"{len(sample)} answers the same when alone; memory {growth:+.1%} over the second half")
    assert growth < MAX_GROWTH
    assert "Traceback" not in server.log, server.log


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", help="a vision model (default: a small seeded Qwen2-VL)")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    seeds = [f"{args.seed}/{number}" for number in range(args.requests)]
    with tempfile.TemporaryDirectory() as folder:
        if args.model is None:
            from support.checkpoints import make_checkpoint

            args.model = make_checkpoint("qwen2_vl", Path(folder))
        with running_server(args.model, "--max-total-tokens", POOL_TOKENS, *flags) as server:
            soak(server, seeds, args.concurrency)
    print("Passed.")


if __name__ == "__main__":
    main()
