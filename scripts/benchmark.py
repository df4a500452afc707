"""Times SmolVLM-256M through `mmserve serve`, beside transformers' `generate` in float32.

Run it on an idle machine. The servers take turns round by round, so drift hits each alike.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = sorted((Path(__file__).parents[1] / "datasets" / "photos").iterdir())
QUESTION = "Describe this image in detail."
TOKENS = 128

Message = list[dict[str, Any]]


def about_picture(photo: Path, question: str = QUESTION, trim: int = 0) -> Message:
    """`trim` crops a few pixels, which makes the picture new to the caches."""
    image, file = Image.open(photo).convert("RGB"), io.BytesIO()
    image.crop((trim, 0, *image.size)).save(file, "JPEG", quality=95)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def story(number: int) -> Message:
    return [
        {"role": "user", "content": [{"type": "text", "text": f"Story {number}: a sea voyage."}]}
    ]


@contextlib.contextmanager
def server(draft: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "mmserve.api", "serve", MODEL, "--port", str(port)]
    command += ["--draft", draft, "--mm-processor-kwargs", '{"do_image_splitting": false}']
    url, started = f"http://127.0.0.1:{port}", time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                if process.poll() is not None or time.perf_counter() - started > 600:
                    sys.exit(f"the server did not start; try: {' '.join(command)}")
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            httpx.get(f"{url}/health").raise_for_status()
            ready, parent = time.perf_counter() - started, psutil.Process(process.pid)
            resident = sum(p.memory_info().rss for p in [parent, *parent.children(recursive=True)])
            print(f"--draft {draft}: ready in {ready:.1f} s, {resident / 2**30:.2f} GiB resident")
            yield url
        finally:
            process.terminate()


def stream(url: str, conversations: list[Message], tokens: int = TOKENS) -> tuple[float, float]:
    """Stream all at once. Returns the seconds that it took, and the tokens a step."""

    async def one(client: httpx.AsyncClient, messages: Message) -> Any:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        response = await client.post(f"{url}/v1/chat/completions", json=body)
        usage = json.loads(response.raise_for_status().text.split("\n\ndata: ")[-2])["usage"]
        assert usage["completion_tokens"] == tokens
        return usage["completion_tokens_wo_jump_forward"]

    async def together() -> tuple[float, float]:
        async with httpx.AsyncClient(timeout=600) as client:
            started = time.perf_counter()
            steps = await asyncio.gather(*(one(client, messages) for messages in conversations))
            return time.perf_counter() - started, tokens * len(steps) / sum(steps)

    return asyncio.run(together())


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_server(url: str, round_number: int) -> dict[str, float]:
    httpx.post(f"{url}/flush_cache").raise_for_status()
    pictures = [about_picture(photo, trim=round_number) for photo in PHOTOS]
    first_tokens = [stream(url, [picture], tokens=1)[0] for picture in pictures]
    seconds, per_step = zip(*(stream(url, [picture]) for picture in pictures), strict=True)
    with busy_core():
        crowded, _ = stream(url, [story(0)])
    return {
        "first token for a new picture, s": statistics.median(first_tokens),
        "one stream, cached picture, tok/s": TOKENS / statistics.mean(seconds),
        "one stream, cached picture, tok/step": statistics.harmonic_mean(per_step),
        "one stream, text, tok/s": TOKENS / stream(url, [story(0)])[0],
        "one stream, text, a busy core, tok/s": TOKENS / crowded,
        "32 streams, text, tok/s": 32 * TOKENS / stream(url, [story(i) for i in range(32)])[0],
    }


class Baseline:
    def __init__(self) -> None:
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self._model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        self._inputs = AutoProcessor.from_pretrained(MODEL).apply_chat_template(
            story(0),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        self._generate(4)

    def _generate(self, tokens: int) -> None:
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        self._model.generate(**self._inputs, **limits, do_sample=False)

    def measure(self) -> dict[str, float]:
        started = time.perf_counter()
        self._generate(TOKENS)
        return {"one stream, text, tok/s": TOKENS / (time.perf_counter() - started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--drafts", nargs="+", default=["none", "auto"], help="a server for each")
    args = parser.parse_args()
    results: dict[tuple[str, str], list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        urls = {f"--draft {draft}": stack.enter_context(server(draft)) for draft in args.drafts}
        baseline = Baseline()
        for round_number in range(args.rounds):
            figures = {name: measure_server(url, round_number) for name, url in urls.items()}
            for name, measured in ({"transformers": baseline.measure()} | figures).items():
                for metric, value in measured.items():
                    results[metric, name].append(value)
    base = statistics.median(results["one stream, text, tok/s", "transformers"])
    for (metric, name), values in sorted(results.items()):
        median = statistics.median(values)
        ratio = f"{median / base:5.1f}x transformers" if metric.endswith("tok/s") else ""
        print(f"{metric:38}{name:16}{median:8.2f} ({min(values):.2f} to {max(values):.2f}) {ratio}")


if __name__ == "__main__":
    main()
