"""The workloads of compare.py, and one round of them against one contender."""

import contextlib
import random
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import replace

from mmserve.api.bench.client import Target, connect
from mmserve.api.bench.data import BUNDLED, DESCRIBE, Dataset, about_picture, load_dataset
from mmserve.api.bench.measure import measure
from mmserve.api.bench.options import BenchOptions, Load
from mmserve.api.bench.pictures import Picture
from mmserve.api.bench.results import Run
from mmserve.config import ConfigError

# These are the table's headings. Saved runs carry them as the names of their data sets.
ONE_STREAM = "One stream, cached picture, tok/s"
MANY_STREAMS = "32 streams, tok/s"
FIRST_TOKEN = "First token for a new image, s"
ARENA = "Arena, 4 at a time, tok/s"
TEXT = "One stream, text, tok/s"
BUSY_CORE = "Text, a busy core, tok/s"
WORKLOADS = {
    "picture": ONE_STREAM,
    "32-streams": MANY_STREAMS,
    "first-token": FIRST_TOKEN,
    "arena": ARENA,
    "text": TEXT,
    "busy-core": BUSY_CORE,
}
DEFAULT_WORKLOADS = ("picture", "32-streams", "first-token", "arena")

_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg")
_WARM_UP_TOKENS = 4

# It takes a data set, a load, each answer's length and a cache buster, and times the answers.
Contender = Callable[[Dataset, Load, int, str], Awaitable[Run]]


async def one_round(
    contender: Contender, workloads: Collection[str], max_tokens: int
) -> AsyncIterator[Run]:
    arena, cache_buster = replace(load_dataset(None, 8, seed=0), name=ARENA), secrets.token_hex()
    warm_up = Dataset("warm-up", arena.samples[-1:])
    await contender(warm_up, Load(), _WARM_UP_TOKENS, f"{cache_buster} warm-up")
    await contender(_new_stories(), Load(), _WARM_UP_TOKENS, cache_buster)

    for photo in _PHOTOS if FIRST_TOKEN in workloads or ONE_STREAM in workloads else ():
        samples = [about_picture(Picture(BUNDLED / "photos" / photo, photo), DESCRIBE)]
        # The two run back to back, since some servers cache only the last picture.
        first = await contender(Dataset(FIRST_TOKEN, samples), Load(), 1, cache_buster + photo)
        if FIRST_TOKEN in workloads:
            yield first
        if ONE_STREAM in workloads:
            cached = Dataset(ONE_STREAM, samples)
            yield await contender(cached, Load(), max_tokens, cache_buster + photo)
    for dataset, load in (
        (_new_stories(), Load()),
        (arena, Load(max_concurrency=4)),
        (_stories(TEXT, [0]), Load()),
        (_stories(BUSY_CORE, [0]), Load()),
    ):
        if dataset.name in workloads:
            with _busy_core() if dataset.name == BUSY_CORE else contextlib.nullcontext():
                run = await contender(dataset, load, max_tokens, cache_buster)
            yield run


async def measure_server(
    target: Target, dataset: Dataset, load: Load, max_tokens: int, cache_buster: str
) -> Run:
    # With ignore_eos, every server generates the same number of tokens, whatever its answers are.
    async with connect(target, BenchOptions(ignore_eos=True, max_tokens=max_tokens)) as client:
        run = await measure(client, dataset, load, cache_buster)
    for request in run.requests:
        if request.error or request.tokens != max_tokens:
            problem = request.error or f"{request.tokens} tokens, not {max_tokens}"
            raise ConfigError(f"{run.name}, {run.dataset}: {problem!r}")
    return run


def _new_stories() -> Dataset:
    """Random numbers keep these prompts from hitting the prefix cache of an earlier round."""
    return _stories(MANY_STREAMS, random.sample(range(10_000, 100_000), 32))


def _stories(name: str, numbers: Iterable[int]) -> Dataset:
    parts = ({"type": "text", "text": f"Story {number}: a sea voyage."} for number in numbers)
    return Dataset(name, [{"messages": [{"role": "user", "content": [part]}]} for part in parts])


@contextlib.contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
