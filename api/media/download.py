"""Reads an http or https URL, from allowed addresses only."""

import errno
import re
import socket
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from mmserve.request_errors import RequestError

from ..options import Network, ServerOptions
from .addresses import is_allowed

# Some image hosts refuse a library's default user agent.
_HEADERS = {"user-agent": "mmserve (image fetcher)", "accept": "image/*,*/*;q=0.5"}
MAX_HEADER_BYTES = 2**16  # For one line of the response's headers.

# What RFC 3986 does not allow in a path or a query.
_ILLEGAL = re.compile(r"[^\w.~:/?\[\]@!$&'()*+,;=%-]|%(?![0-9a-fA-F]{2})", re.ASCII)


async def download(url: str, options: ServerOptions) -> AsyncGenerator[bytes, None]:
    """Yields the content in pieces, and decompresses only as fast as the caller reads."""
    guard = partial(_socket_if_allowed, options.media_networks())
    # A session for each file: no connection, cookie or DNS answer outlives it.
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=guard, resolver=aiohttp.ThreadedResolver()),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=_HEADERS,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        # A signed URL must be sent byte for byte, and aiohttp would undo escapes such as %2F.
        requote_redirect_url=False,
        middlewares=[_escape_illegal],
        timeout=aiohttp.ClientTimeout(),  # The caller enforces the deadline.
        trust_env=False,  # A proxy would bypass the address guard.
    )
    try:
        # aiohttp gives up on reaching its limit, not on passing it.
        request = partial(session.get, max_redirects=options.max_fetch_redirects + 1)
        async with session, request(_as_written(url)) as response:
            if response.status != 200:
                raise RequestError(f"the URL answered with status {response.status}")
            async for piece in response.content.iter_any():
                yield piece
    except RequestError:
        raise
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise RequestError(_explain(error, options)) from None


def _as_written(url: str) -> URL:
    """Keeps the path and query as they are. Only the host is normalised, as it may need IDNA."""
    return _with_target(URL(url), URL(url, encoded=True).raw_path_qs)


def _with_target(url: URL, path_and_query: str) -> URL:
    return URL(f"{url.scheme}://{url.raw_authority}{path_and_query}", encoded=True)


async def _escape_illegal(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Escapes spaces and non-ASCII characters, which both clients and redirects leave in URLs."""
    target = _ILLEGAL.sub(lambda m: quote(m[0], errors="surrogateescape"), request.url.raw_path_qs)
    request.url = _with_target(request.url, target)
    return await send(request)


def _socket_if_allowed(networks: list[Network], address_info: tuple[Any, ...]) -> socket.socket:
    """Checks each connection's resolved address, so redirects and DNS rebinding are covered."""
    family, kind, protocol, _, address = address_info
    if not is_allowed(address[0], networks):
        raise PermissionError(errno.EACCES, "not a public address")
    return socket.socket(family, kind, protocol)


def _explain(error: Exception, options: ServerOptions) -> str:
    """Replaces aiohttp's messages, which name addresses that a client should not learn."""
    if isinstance(error, aiohttp.TooManyRedirects):
        return f"the URL has over {options.max_fetch_redirects} redirects (--max-fetch-redirects)"
    if isinstance(error, aiohttp.RedirectClientError):
        return "the URL redirects to something that is no http or https URL"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the URL's host has no valid TLS certificate, or speaks no TLS"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the URL's host was not found"
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.errno == errno.EACCES:
            return "the URL leads to an address that is not public (--allowed-media-networks)"
        return "the URL's host cannot be reached"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"the URL's answer is damaged, or has a header of over {MAX_HEADER_BYTES:,} bytes"
    if isinstance(error, ValueError):
        return "the URL is not valid"
    return "the URL's answer is damaged or cut short"
