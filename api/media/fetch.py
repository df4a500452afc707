"""Replaces the image URLs in a request's messages with their bytes, within the limits."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from mmserve.request import RequestError

from ..options import ServerOptions
from .files import read_file

CONCURRENT_FETCHES = 16  # of one request

_SCHEME = re.compile(r"\s*(https?|file):", re.IGNORECASE)


@dataclass(frozen=True)
class _Link:
    name: str  # such as messages[0].content[1]
    part: dict[str, Any]
    url: str
    detail: Any


async def fetch_images(
    messages: list[dict[str, Any]], options: ServerOptions, max_images: int
) -> None:
    """Changes the messages in place. What is malformed is left for the prompt builder to refuse."""
    links = list(_find_links(messages))
    if not links:
        return
    if len(links) > max_images:
        message = f"the messages have {len(links)} image URLs; the limit is {max_images}"
        raise RequestError(f"{message} (--max-images)", "messages")

    fetcher = _Fetcher(options)
    tasks: dict[str, asyncio.Task[bytes]] = {}
    try:
        async with asyncio.TaskGroup() as group:  # the first failure cancels the rest
            for link in links:
                if link.url not in tasks:
                    tasks[link.url] = group.create_task(fetcher.fetch(link))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    for link in links:
        link.part.pop("image_url", None)
        link.part.update(type="image", image=tasks[link.url].result(), detail=link.detail)


def _find_links(messages: list[dict[str, Any]]) -> Iterator[_Link]:
    for i, message in enumerate(messages):
        content = message.get("content")
        for j, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
                url, detail = part.get(part["type"]), part.get("detail")
                if isinstance(url, dict):
                    detail = url.get("detail", detail)
                    url = url.get("url")
                if isinstance(url, str) and _SCHEME.match(url):
                    yield _Link(f"messages[{i}].content[{j}]", part, url.strip(), detail)


class _Fetcher:
    """The fetches of one request, which share a deadline and a byte count."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._deadline = asyncio.get_running_loop().time() + options.fetch_timeout
        self._slots = asyncio.Semaphore(CONCURRENT_FETCHES)
        self._total_bytes = 0

    async def fetch(self, link: _Link) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline), self._slots:
                return await self._collect(link.url)
        except TimeoutError:
            problem = f"the fetch took over {self._options.fetch_timeout:g} s (--fetch-timeout)"
        except RequestError as error:
            problem = str(error)
        raise RequestError(f"{link.name}: {problem}", link.name)

    async def _collect(self, url: str) -> bytes:
        each, in_all = self._options.max_fetch_bytes, self._options.max_body_bytes
        data = bytearray()
        async with aclosing(self._pieces(url)) as pieces:
            async for piece in pieces:
                data += piece
                self._total_bytes += len(piece)
                if len(data) > each:
                    raise RequestError(f"the image has over {each:,} bytes (--max-fetch-bytes)")
                if self._total_bytes > in_all:
                    raise RequestError(f"the images have over {in_all:,} bytes (--max-body-bytes)")
        return bytes(data)

    async def _pieces(self, url: str) -> AsyncGenerator[bytes, None]:
        options = self._options
        if url.lower().startswith("file:"):
            folder = options.allowed_local_media_path
            yield await asyncio.to_thread(read_file, url, folder, options.max_fetch_bytes + 1)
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
