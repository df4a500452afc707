"""Shows how a server's CPU time and memory grow at ten times the prompt, images and queue.

It serves the tests' small Qwen2-VL, whose arithmetic is too cheap to hide the overhead around it.
It needs Linux and the dev extra. It measures CPU time on one thread, so the figures hold on a busy
machine too.
"""

import asyncio
import json
import random
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from mmserve.api.bench.client import Target, connect
from mmserve.api.bench.data import BUNDLED, Dataset, Sample
from mmserve.api.bench.measure import measure
from mmserve.api.bench.options import BenchOptions, Load
from mmserve.api.bench.pictures import Picture
from mmserve.api.bench.results import Run
from mmserve.api.bench.table import aligned, number

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import make_checkpoint
from support.server import Server, running_server

CONTEXT = 16384
PICTURE = Picture(BUNDLED / "photos" / "rocket.jpg", "rocket.jpg", long_side=336)
WORDS = ("cat", "dog", "red", "blue", "one", "two", "story", "world")  # One token each.
OPTIONS = BenchOptions(max_tokens=16, ignore_eos=True)


def sample(words: int, images: int) -> Sample:
    text = {"type": "text", "text": " ".join(random.choices(WORDS, k=words))}
    parts = [{"type": "image_url", "image_url": {"url": PICTURE}}] * images + [text]
    return {"messages": [{"role": "user", "content": parts}]}


# Each case has a base size, a function that makes the requests for a size, and a load.
CASES: dict[str, tuple[int, Callable[[int], list[Sample]], Load]] = {
    "prompt length": (1000, lambda n: [sample(n, 0) for _ in range(5)], Load(max_concurrency=1)),
    "image count": (4, lambda n: [sample(20, n) for _ in range(5)], Load(max_concurrency=1)),
    "queue depth": (100, lambda n: [sample(20, 1) for _ in range(n)], Load()),
}


def decoder_work(config: dict[str, int], run: Run) -> float:
    """Multiply-adds in a layer. Attention's part grows with the square of the length."""
    width = config["hidden_size"]
    kv_width = width * config["num_key_value_heads"] / config["num_attention_heads"]
    weights = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    lengths = ((request.prompt_tokens or 0) + request.tokens for request in run.requests)
    return sum(length * weights + length**2 * width for length in lengths)


def send(server: Server, samples: list[Sample], load: Load) -> Run:
    async def run() -> Run:
        async with connect(Target("small", server.url), OPTIONS) as client:
            return await measure(client, Dataset("", samples), load, str(random.random()))

    result = asyncio.run(run())
    if result.errors():
        sys.exit(f"requests failed: {result.errors()}")
    server.wait_until_idle()
    return result


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def mebibytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def costs(model: Path, config: dict[str, int], case: str) -> list[dict[str, float]]:
    """Measures the base size and ten times that. Memory is the peak above the idle server's."""
    base, make, load = CASES[case]
    flags = ("--device", "cpu", "--max-total-tokens", 4 * CONTEXT)
    with running_server(model, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        pids = {"front end": server.process.pid, "engine": server.engine_pid}
        send(server, [sample(20, 1)], load)
        idle = {part: mebibytes(pid, "VmRSS") for part, pid in pids.items()}
        results = []
        for size in (base, 10 * base):
            for pid in pids.values():
                # Resets the peak resident size.
                Path(f"/proc/{pid}/clear_refs").write_text("5")
            before = {part: cpu_seconds(pid) for part, pid in pids.items()}
            run = send(server, make(size), load)
            cost = {case: size, "decoder work, 1e9": decoder_work(config, run) / 1e9}
            for part, pid in pids.items():
                cost[f"{part}, CPU s"] = cpu_seconds(pid) - before[part]
                cost[f"{part}, MiB"] = mebibytes(pid, "VmHWM") - idle[part]
            results.append(cost)
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = make_checkpoint("qwen2_vl", Path(folder))
        config = json.loads((model / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = CONTEXT
        (model / "config.json").write_text(json.dumps(config))
        for case in CASES:
            base, large = costs(model, config["text_config"], case)
            table = [["", "base", "ten times", "growth"]]
            for name, cost in base.items():
                growth = f"{large[name] / cost:.1f}x" if cost > 0 else "-"
                table.append([name, number(cost), number(large[name]), growth])
            print(aligned(table), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
