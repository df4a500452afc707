"""Sends requests to one server, and notes when each byte comes back."""

import asyncio
import contextlib
import json
import random
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from tqdm import tqdm

from mmserve.config import ConfigError

from .data import PLACE, Sample, token_limit
from .options import BenchOptions, Load
from .stream import Answer, error_message, read_stream

_MAX_ERROR_BYTES = 4096
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Target:
    name: str
    url: str  # The base URL, without /v1.


def parse_target(text: str) -> Target | None:
    """Reads URL or NAME=URL. None if it is neither."""
    if not (match := re.fullmatch(r"(?:([^=]+)=)??(https?://.*)", text)):
        return None
    name, url = match[1], re.sub(r"(/v1(/chat/completions)?)?/*$", "", match[2], count=1)
    try:
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        is_plain = False
    # A password or a token in the URL would end up in the results.
    if not is_plain or "@" in parts.netloc:
        raise ConfigError("a URL must look like http://host:8000, with no password and no query")
    return Target(name or parts.netloc + parts.path, url)


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, target: Target, model: str, options: BenchOptions
    ) -> None:
        self._session = session
        self.target = target
        self.model = model
        self.options = options

    def encode(self, samples: Sequence[Sample], cache_buster: str) -> list[bytes]:
        """Encodes all bodies before the clock starts. `cache_buster` seeds the media's tint."""
        tint_rng = None if self.options.reuse_images else random.Random(cache_buster)
        # Videos can take minutes to encode.
        progress = tqdm(samples, "encoding", unit="request", leave=False, disable=None, delay=1)
        bodies = map(self._body, progress)
        return [json.dumps(body, default=lambda p: p.url(tint_rng)).encode() for body in bodies]

    def _body(self, sample: Sample) -> dict[str, Any]:
        """The sample's fields override the defaults, and the flags override both."""
        options = self.options
        body: dict[str, Any] = {"model": self.model, "temperature": 0}
        body |= {"seed": options.seed} if options.repeatability else {}
        body |= {name: value for name, value in sample.items() if name not in (PLACE, "max_tokens")}
        body["max_completion_tokens"] = min(token_limit(sample), options.max_tokens)
        body |= {"ignore_eos": True} if options.ignore_eos else {}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body | (options.extra_body or {})

    async def send(self, body: bytes) -> Answer:
        url, sent = f"{self.target.url}/v1/chat/completions", time.perf_counter()
        payload = aiohttp.BytesPayload(body, content_type="application/json")
        try:
            async with self._session.post(url, data=payload, allow_redirects=False) as response:
                if response.status == 200:
                    arriving = response.content.iter_any()
                    return read_stream(sent, [(time.perf_counter(), p) async for p in arriving])
                problem = await _http_error(response)
        except TimeoutError:
            problem = f"not finished in {self.options.timeout:g} s"
        except aiohttp.ClientError as error:
            problem = f"{type(error).__name__}: {error}"
        return Answer(sent, time.perf_counter(), error=problem)

    async def send_all(self, bodies: Sequence[bytes], load: Load, title: str) -> list[Answer]:
        """A request's clock starts when it is sent, so after any wait for `max_concurrency`."""
        slots = asyncio.Semaphore(load.max_concurrency or len(bodies))
        delays = arrival_times(len(bodies), load.request_rate, self.options.seed)

        async def arrive(body: bytes, delay: float) -> Answer:
            await asyncio.sleep(delay)
            async with slots:
                answer = await self.send(body)
            bar.update()
            return answer

        with tqdm(total=len(bodies), desc=title, unit="request", leave=False, disable=None) as bar:
            return await asyncio.gather(*map(arrive, bodies, delays))


def arrival_times(count: int, rate: float | None, seed: int) -> list[float]:
    """A Poisson process, given that `count` arrive in `count / rate` seconds.

    With independent gaps, the real rate of a short run would vary widely.
    """
    if rate is None:
        return [0.0] * count
    rng = random.Random(seed)
    times = sorted(rng.uniform(0, count / rate) for _ in range(count))
    return [moment - times[0] for moment in times]


@contextlib.asynccontextmanager
async def connect(target: Target, options: BenchOptions) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        # A connection kept alive can be closed by the server just as it is reused.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=options.timeout),
        headers={"Authorization": f"Bearer {options.api_key}"} if options.api_key else {},
    ) as session:
        yield Client(session, target, options.model or await _first_model(session, target), options)


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str:
    url, timeout = f"{target.url}/v1/models", aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
    try:
        async with session.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise ConfigError(f"{url} gave {await _http_error(response)!r}")
            return str(json.loads(await response.read())["data"][0]["id"])
    except ConfigError:
        raise
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConfigError(
            f"no server answers at {target.url}: {str(error) or 'timed out'}"
        ) from error
    except (LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{url} lists no model; name one with --model") from error


async def _http_error(response: aiohttp.ClientResponse) -> str:
    body = await response.content.read(_MAX_ERROR_BYTES)
    return f"HTTP {response.status}: {error_message(body.decode(errors='replace'))}"
