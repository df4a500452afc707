"""The workloads of compare.py, and one round of them against one contender."""

import contextlib
import io
import random
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import replace

from PIL import Image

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
TILES = "17 tiles: first token, s"
LARGE_ONE_STREAM = "2B: one stream, tok/s"
LARGE_MANY_STREAMS = "2B: 16 streams, tok/s"
LARGE_FIRST_TOKEN = "2B: first token for 0.4 megapixels, s"
LATENCIES = (FIRST_TOKEN, TILES, LARGE_FIRST_TOKEN)
WORKLOADS = {
    "picture": ONE_STREAM,
    "32-streams": MANY_STREAMS,
    "first-token": FIRST_TOKEN,
    "arena": ARENA,
    "text": TEXT,
    "busy-core": BUSY_CORE,
    "17-tiles": TILES,
    "2b-one-stream": LARGE_ONE_STREAM,
    "2b-16-streams": LARGE_MANY_STREAMS,
    "2b-first-token": LARGE_FIRST_TOKEN,
}
GROUPS = {
    "one-tile": ("picture", "32-streams", "first-token", "arena"),
    "2b": ("2b-one-stream", "2b-16-streams", "2b-first-token"),
}

_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg")
_SQUARE_PHOTO = "astronaut.png"  # Only a square picture is split into 4 by 4 tiles and an overview.
_LARGE_SIDE = 644  # A multiple of Qwen's 28 pixels, which no server resizes.
_WARM_UP_TOKENS = 4
_ANSWER_TOKENS = 128
_SHORTER_ANSWERS = dict.fromkeys(LATENCIES, 1) | {LARGE_ONE_STREAM: 32, LARGE_MANY_STREAMS: 64}

# It takes a data set, a load, each answer's length and a cache buster, and times the answers.
Contender = Callable[[Dataset, Load, int, str], Awaitable[Run]]


def headings(names: Iterable[str]) -> set[str]:
    """Each name is a workload's or a group's."""
    return {WORKLOADS[name] for each in names for name in GROUPS.get(each, (each,))}


async def one_round(
    contender: Contender, workloads: Collection[str], max_tokens: int | None
) -> AsyncIterator[list[Run]]:
    """Yields only whole workloads, so that an interruption leaves none half measured."""
    arena, cache_buster = replace(load_dataset(None, 8, seed=0), name=ARENA), secrets.token_hex()
    for dataset in _warm_ups(workloads, arena):
        await contender(dataset, Load(), _WARM_UP_TOKENS, f"{cache_buster} warm-up")

    async def timed(dataset: Dataset, tint: str) -> Run:
        tokens = _SHORTER_ANSWERS.get(dataset.name, _ANSWER_TOKENS)
        if max_tokens and dataset.name not in LATENCIES:
            tokens = max_tokens
        load = Load(max_concurrency=4) if dataset.name == ARENA else Load()
        with _busy_core() if dataset.name == BUSY_CORE else contextlib.nullcontext():
            return await contender(dataset, load, tokens, cache_buster + tint)

    if FIRST_TOKEN in workloads or ONE_STREAM in workloads:
        runs = []
        for photo in _PHOTOS:
            # The two run back to back, since some servers cache only the last picture.
            runs.append(await timed(_photo(FIRST_TOKEN, photo), photo))
            if ONE_STREAM in workloads:
                runs.append(await timed(_photo(ONE_STREAM, photo), photo))
        yield [run for run in runs if run.dataset in workloads]
    for dataset in (
        _new_stories(MANY_STREAMS, 32),
        arena,
        _stories(TEXT, [0]),
        _stories(BUSY_CORE, [0]),
        _photo(TILES, _SQUARE_PHOTO, mm_processor_kwargs={"do_image_splitting": True}),
        _new_stories(LARGE_ONE_STREAM, 1),
        _new_stories(LARGE_MANY_STREAMS, 16),
        _photo(LARGE_FIRST_TOKEN, _SQUARE_PHOTO, _LARGE_SIDE),
    ):
        if dataset.name in workloads:
            yield [await timed(dataset, dataset.name)]


def _warm_ups(workloads: Collection[str], arena: Dataset) -> list[Dataset]:
    """An arena's picture could take a minute at 2B, or in 17 tiles."""
    if set(workloads) - headings(["17-tiles", "2b"]):
        return [Dataset("warm-up", arena.samples[-1:]), _new_stories("warm-up", 32)]
    return [_strip(), _new_stories("warm-up", 16 if LARGE_MANY_STREAMS in workloads else 1)]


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


def _photo(name: str, photo: str, long_side: int | None = None, **fields: object) -> Dataset:
    picture = Picture(BUNDLED / "photos" / photo, photo, long_side)
    return Dataset(name, [about_picture(picture, DESCRIBE) | fields])


def _strip() -> Dataset:
    """A picture that is cheap for any model, also in a server that always splits."""
    file = io.BytesIO()
    Image.new("RGB", (256, 64), "grey").save(file, "PNG")
    return Dataset("warm-up", [about_picture(Picture(file.getvalue(), "strip"), DESCRIBE)])


def _new_stories(name: str, count: int) -> Dataset:
    """Random numbers keep these prompts from hitting the prefix cache of an earlier round."""
    return _stories(name, random.sample(range(10_000, 100_000), count))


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
