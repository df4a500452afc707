"""One run: a data set sent to one server under one load."""

import random
from collections.abc import Sequence
from datetime import UTC, datetime

from mmserve.config import ConfigError

from .client import Client
from .data import PLACE, Dataset, Sample
from .options import REPLAYS, Load
from .results import Repeatability, Run, summarise, timings
from .stream import Answer

_SETTINGS = ("max_tokens", "ignore_eos", "seed", "reuse_images", "extra_body")
_REFUSALS = ("HTTP 400", "HTTP 413", "HTTP 422")


async def warm_up(client: Client, dataset: Dataset, cache_buster: str) -> None:
    """Keeps a server's start-up costs out of the results, and fails early on a bad setup."""
    (body,) = client.encode(dataset.samples[-1:], f"{cache_buster} warm-up")
    answer = await client.send(body)
    _add_place_to_error(answer, dataset.samples[-1])
    if error := answer.error:
        raise ConfigError(f"{client.target.name} failed the warm-up request: {error!r}")


async def measure(client: Client, dataset: Dataset, load: Load, cache_buster: str) -> Run:
    options, target = client.options, client.target
    bodies, started = client.encode(dataset.samples, cache_buster), datetime.now(UTC)
    answers = await client.send_all(bodies, load, f"{target.name}, {load}")
    for answer, sample in zip(answers, dataset.samples, strict=True):
        _add_place_to_error(answer, sample)
    return Run(
        name=target.name,
        url=target.url,
        model=client.model,
        started=started,
        dataset=dataset.name,
        load=load,
        settings={name: getattr(options, name) for name in _SETTINGS},
        figures=summarise(answers, options.max_tokens),
        repeatability=await _replay(client, bodies, answers) if options.repeatability else None,
        requests=timings(answers),
    )


def _add_place_to_error(answer: Answer, sample: Sample) -> None:
    """Only if the request is at fault, so that other errors stay equal and are counted together."""
    if PLACE in sample and answer.error and answer.error.startswith(_REFUSALS):
        answer.error = f"{sample[PLACE]}: {answer.error}"


async def _replay(
    client: Client, bodies: Sequence[bytes], answers: Sequence[Answer]
) -> Repeatability:
    """Resends some requests one at a time. A replay that fails counts as a different answer."""
    good = [index for index, answer in enumerate(answers) if answer.error is None]
    chosen = random.Random(client.options.seed).sample(good, min(REPLAYS, len(good)))
    alone = await client.send_all(
        [bodies[index] for index in chosen], Load(max_concurrency=1), "replaying alone"
    )
    same = sum(
        again.error is None and again.text == answers[index].text
        for index, again in zip(chosen, alone, strict=True)
    )
    return Repeatability(replayed=len(chosen), differing=len(chosen) - same)
