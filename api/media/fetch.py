"""Fetches the URLs in a conversation, within the limits on time, size and address."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, field
from itertools import chain

from mmserve.config import MIB, EngineOptions
from mmserve.inputs.conversation import Conversation
from mmserve.request_errors import RequestError

from ..options import ServerOptions
from ..spool import Spool
from .files import open_file

CONCURRENT_FETCHES = 16  # For one request.
MAX_URL_LENGTH = 2**16

_SCHEME = re.compile(r"\s*(https?|file):", re.IGNORECASE)


@dataclass(frozen=True)
class MediaSurvey:
    num_characters: int = 0  # In all media URLs, data URLs included.
    num_links: int = 0  # Images, PDFs and frames whose URL has to be fetched.
    num_video_links: int = 0
    links: dict[str, str] = field(default_factory=dict)  # Each such URL, to its first `param`.


def survey_media(conversation: Conversation) -> MediaSurvey:
    """It takes time for each part, so a large conversation needs a thread."""
    num_characters = num_links = num_video_links = 0
    links: dict[str, str] = {}
    for part in chain.from_iterable(media.files for media in conversation.media):
        if isinstance(part.source, str):
            num_characters += len(part.source)
            if _SCHEME.match(part.source, 0, MAX_URL_LENGTH):
                num_video_links += part.modality == "video"
                num_links += part.modality != "video"
                links.setdefault(part.source, part.param)
    return MediaSurvey(num_characters, num_links, num_video_links, links)


async def fetch_media(
    conversation: Conversation,
    survey: MediaSurvey,
    options: ServerOptions,
    max_images: int,
    reserve_memory: Callable[[int], Awaitable[None]] | None = None,
    max_videos: int = EngineOptions.max_videos,
) -> tuple[Conversation, int]:
    """Returns a copy with bytes in place of the surveyed URLs, and the number of bytes fetched.

    The files are spooled to disk, and read into memory only once `reserve_memory` returns.
    """
    if survey.num_links > max_images:
        message = f"the messages have over {max_images} media URLs (--max-images)"
        raise RequestError(message, "messages")
    if survey.num_video_links > max_videos:
        message = f"the messages have over {max_videos} video URLs (--max-videos)"
        raise RequestError(message, "messages")

    def with_files() -> Conversation:
        files = {url: spool.take() for url, spool in spools.items()}
        return conversation.with_sources(
            lambda p: files.get(p.source, p.source) if isinstance(p.source, str) else p.source
        )

    fetcher = _Fetcher(options)
    with ExitStack() as stack:
        spools = {url: stack.enter_context(closing(Spool())) for url in survey.links}
        try:
            async with asyncio.TaskGroup() as group:  # The first failure cancels the rest.
                for url, param in survey.links.items():
                    group.create_task(fetcher.fetch(url, param, spools[url]))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if reserve_memory:
            await reserve_memory(fetcher.total_bytes)
        return await asyncio.to_thread(with_files), fetcher.total_bytes


class _Fetcher:
    """The fetches of one request, which share a deadline and a byte count."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._deadline = asyncio.get_running_loop().time() + options.fetch_timeout
        self._slots = asyncio.Semaphore(CONCURRENT_FETCHES)
        self.total_bytes = 0

    async def fetch(self, url: str, param: str, file: Spool) -> None:
        try:
            async with asyncio.timeout_at(self._deadline), self._slots:
                return await self._collect(url, file)
        except TimeoutError:
            problem = f"the fetch took over {self._options.fetch_timeout:g} s (--fetch-timeout)"
        except RequestError as error:
            problem = str(error)
        raise RequestError(f"{param}: {problem}", param)

    async def _collect(self, url: str, file: Spool) -> None:
        if len(url) > MAX_URL_LENGTH:
            raise RequestError(f"the URL has over {MAX_URL_LENGTH:,} characters")
        each, in_all = self._options.max_fetch_bytes, self._options.max_body_bytes
        async with aclosing(self._pieces(url.strip())) as pieces:
            async for piece in pieces:
                self.total_bytes += len(piece)
                if file.size + len(piece) > each:
                    raise RequestError(f"the file has over {each:,} bytes (--max-fetch-bytes)")
                if self.total_bytes > in_all:
                    raise RequestError(f"the files have over {in_all:,} bytes (--max-body-bytes)")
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
            raise RequestError("this server fetches no URLs: send the file as a data URL")


def _import_download() -> Callable[[str, ServerOptions], AsyncGenerator[bytes, None]]:
    """Importing aiohttp takes too long for start-up or for the event loop."""
    from .download import download

    return download
