"""Replaces the image URLs in a request's messages with their bytes, within the limits."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mmserve.config import MIB
from mmserve.request import RequestError

from ..options import ServerOptions
from ..spool import Spool
from .files import open_file

CONCURRENT_FETCHES = 16  # of one request
MAX_URL_LENGTH = 2**16

_SCHEME = re.compile(r"\s*(https?|file):", re.IGNORECASE)


@dataclass(frozen=True)
class _Link:
    name: str  # such as messages[0].content[1]
    part: dict[str, Any]
    url: str
    detail: Any


def survey_images(messages: list[dict[str, Any]]) -> tuple[int, bool]:
    """The characters in all images' URLs, and whether one of them needs to be fetched."""
    length, has_links = 0, False
    for link in _find_images(messages):
        length += len(link.url)
        has_links = has_links or _needs_fetch(link)
    return length, has_links


async def fetch_images(
    messages: list[dict[str, Any]],
    options: ServerOptions,
    max_images: int,
    wait_for_room: Callable[[int], Awaitable[None]] | None = None,
) -> int:
    """Changes the messages in place, and returns the number of bytes that it fetched.

    They wait on disk until `wait_for_room` returns. What is malformed is left for the prompt
    builder to refuse.
    """
    found = filter(_needs_fetch, _find_images(messages))
    links = await asyncio.to_thread(lambda: list(islice(found, max_images + 1)))
    if len(links) > max_images:
        message = f"the messages have over {max_images} image URLs (--max-images)"
        raise RequestError(message, "messages")

    fetcher = _Fetcher(options)
    spools: dict[str, Spool] = {}
    with ExitStack() as stack:
        try:
            async with asyncio.TaskGroup() as group:  # the first failure cancels the rest
                for link in links:
                    if link.url not in spools:
                        spools[link.url] = stack.enter_context(closing(Spool()))
                        group.create_task(fetcher.fetch(link, spools[link.url]))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if wait_for_room:
            await wait_for_room(fetcher.total_bytes)
        files = await asyncio.to_thread(lambda: {url: s.take() for url, s in spools.items()})
    for link in links:
        link.part.pop("image_url", None)
        link.part.update(type="image", image=files[link.url], detail=link.detail)
    return fetcher.total_bytes


def _find_images(messages: list[dict[str, Any]]) -> Iterator[_Link]:
    for i, message in enumerate(messages):
        content = message.get("content")
        for j, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
                url, detail = part.get(part["type"]), part.get("detail")
                if isinstance(url, dict):
                    detail = url.get("detail", detail)
                    url = url.get("url")
                if isinstance(url, str):
                    yield _Link(f"messages[{i}].content[{j}]", part, url, detail)


def _needs_fetch(link: _Link) -> bool:
    return bool(_SCHEME.match(link.url, 0, MAX_URL_LENGTH))


class _Fetcher:
    """The fetches of one request, which share a deadline and a byte count."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._deadline = asyncio.get_running_loop().time() + options.fetch_timeout
        self._slots = asyncio.Semaphore(CONCURRENT_FETCHES)
        self.total_bytes = 0

    async def fetch(self, link: _Link, file: Spool) -> None:
        try:
            async with asyncio.timeout_at(self._deadline), self._slots:
                return await self._collect(link.url, file)
        except TimeoutError:
            problem = f"the fetch took over {self._options.fetch_timeout:g} s (--fetch-timeout)"
        except RequestError as error:
            problem = str(error)
        raise RequestError(f"{link.name}: {problem}", link.name)

    async def _collect(self, url: str, file: Spool) -> None:
        if len(url) > MAX_URL_LENGTH:
            raise RequestError(f"the URL has over {MAX_URL_LENGTH:,} characters")
        each, in_all = self._options.max_fetch_bytes, self._options.max_body_bytes
        async with aclosing(self._pieces(url.strip())) as pieces:
            async for piece in pieces:
                self.total_bytes += len(piece)
                if file.size + len(piece) > each:
                    raise RequestError(f"the image has over {each:,} bytes (--max-fetch-bytes)")
                if self.total_bytes > in_all:
                    raise RequestError(f"the images have over {in_all:,} bytes (--max-body-bytes)")
                file.write(piece)

    async def _pieces(self, url: str) -> AsyncGenerator[bytes, None]:
        options = self._options
        if url.lower().startswith("file:"):
            with await asyncio.to_thread(open_file, url, options.allowed_local_media_path) as file:
                while piece := await asyncio.to_thread(file.read, MIB):
                    yield piece
        elif options.fetch_images:
            download = await asyncio.to_thread(_import_download)
            async with aclosing(download(url, options)) as pieces:
                async for piece in pieces:
                    yield piece
        else:
            raise RequestError("this server fetches no URLs: send the image as a data URL")


def _import_download() -> Callable[[str, ServerOptions], AsyncGenerator[bytes, None]]:
    """Importing aiohttp takes too long for start-up or for the event loop."""
    from .download import download

    return download
