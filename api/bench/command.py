"""Measures each server in turn, and reports on them together with any saved runs."""

import asyncio
import contextlib
import logging
import math
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from mmserve.config import ConfigError

from .client import Target, connect, parse_target
from .data import PLACE, has_pdf, has_untinted_video, load_dataset, synthetic_videos, token_limit
from .measure import measure, warm_up
from .options import BenchOptions
from .page import render_page
from .results import Run, read_runs, to_json
from .table import as_text

logger = logging.getLogger("mmserve")


def bench(sources: Sequence[str], options: BenchOptions) -> None:
    targets, runs = read_sources(sources)
    try:
        if targets:
            asyncio.run(_measure_all(targets, options, runs))
    except KeyboardInterrupt:
        sys.exit("mmserve: interrupted")
    finally:  # Finished runs are kept, however the benchmark ends.
        if runs:
            print(as_text(runs))
            save(runs, options)
    if any(run.figures.failed or run.figures.over_limit for run in runs):
        sys.exit("mmserve: some requests failed or went over the token limit")


def read_sources(sources: Sequence[str]) -> tuple[list[Target], list[Run]]:
    """Each source is a server to measure, or a file of earlier results."""
    targets, runs = [], []
    for source in sources:
        if target := parse_target(source):
            targets.append(target)
        else:
            runs += read_runs(Path(source))
    return targets, runs


def save(runs: list[Run], options: BenchOptions) -> None:
    for file, render in ((options.json, to_json), (options.html, render_page)):
        if file:
            try:
                file.write_text(render(runs), encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                raise ConfigError(f"cannot write {file}: {error.strerror}") from error


async def _measure_all(targets: Sequence[Target], options: BenchOptions, runs: list[Run]) -> None:
    count, seed = options.num_prompts, options.seed
    if seconds := options.video_seconds:
        dataset = synthetic_videos(seconds, options.video_sides(), options.video_fps, count, seed)
    else:
        dataset = load_dataset(options.dataset, count, seed)
    if cut := sum(options.max_tokens < token_limit(s) < math.inf for s in dataset.samples):
        logger.warning("--max-tokens %d lowers the limit of %d requests", options.max_tokens, cut)
    if not options.reuse_images and (num_pdfs := sum(map(has_pdf, dataset.samples))):
        logger.warning(
            "%d requests have a PDF, which is not made distinct: watch for cache hits", num_pdfs
        )
    if not options.reuse_images and (untinted := [*filter(has_untinted_video, dataset.samples)]):
        logger.warning(
            "%d requests, such as %s, have a video that is not made distinct, since it is at a "
            "URL, is damaged, or is not MP4, MOV, WebM or MKV: watch for cache hits",
            len(untinted),
            untinted[0][PLACE],
        )
    # It does not follow the seed, because a server may have cached the last benchmark's images.
    cache_buster = secrets.token_hex()
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(t, options)) for t in targets]
        for client in clients:
            await warm_up(client, dataset, f"{cache_buster} {len(runs)}")
            for load in options.loads():
                runs.append(await measure(client, dataset, load, f"{cache_buster} {len(runs)}"))
