"""All that the engine knows of one choice of a request."""

import hashlib
import struct
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from typing import Any

from mmserve.config import PAGE_SIZE
from mmserve.finish import Finisher, GrammarState
from mmserve.request import ImageSpan, Request, Token


class Sequence:
    def __init__(self, request: Request, index: int, finisher: Finisher) -> None:
        self.request, self.index, self.finisher = request, index, finisher
        self.matcher: Any = None  # the sampler's, set before it is queued if it has a grammar
        self._grammar_states: deque[GrammarState] = deque()  # after tokens not yet appended
        self._unmatched: int | None = None  # a sampled token that the matcher has yet to see
        prompt = request.prompt
        self.token_ids = list(prompt.token_ids)
        self.max_length = len(prompt.token_ids) + request.max_tokens
        self.num_pending = 0  # the most tokens that steps still in flight may add
        # After the prompt, M-RoPE's three positions are all the token's index plus this.
        self.position_offset = 0
        if prompt.positions is not None:
            self.position_offset = int(prompt.positions.max()) + 1 - len(prompt.token_ids)

        # While it runs:
        self.row = -1  # in the runner's tables
        self.pages: list[int] = []
        self.num_shared_tokens = 0  # in pages that came from the prefix cache, never written again
        self.num_computed_tokens = 0  # once it decodes, this lags by up to a page
        self.num_published_pages = 0
        self.is_decoding = False  # all that is left to compute is the token that it sampled last

        # For its usage:
        self.num_cached_tokens: int | None = None  # set when it is first admitted
        self.num_steps = 0
        self.num_drafted_tokens = 0

        salt = request.cache_salt.encode(errors="surrogatepass")
        self._keys = [hashlib.sha256(salt).digest()]  # the root, then one for each full page

    @property
    def has_output(self) -> bool:
        return self.finisher.num_tokens > 0

    @property
    def follows_grammar(self) -> bool:
        """Whether it has a grammar, and may go on."""
        self._match()
        ended = self._grammar_states and self._grammar_states[-1] != "open"
        return bool(self.matcher and not ended and not self.finisher.reason)

    def grammar_bitmask(self, drafts: tuple[int, ...] = ()) -> Any:
        banned = self.finisher.banned(ahead=len(self._grammar_states) + len(drafts))
        return self.matcher.bitmask(self.finisher.stop_ids, banned, drafts)

    def advance_grammar(self, token_id: int) -> None:
        """The next mask is made when it is first needed. By then a GPU is busy with a step."""
        self._match()
        self._unmatched = token_id

    def _match(self) -> None:
        if self._unmatched is not None:
            self._grammar_states.append(self.matcher.advance(self._unmatched))
            self._unmatched = None

    def append(self, token: Token) -> None:
        self.token_ids.append(token.id)
        if self.matcher:
            self._match()
        self.finisher.feed(token, self._grammar_states.popleft() if self.matcher else "open")

    def images_in(self, start: int, end: int) -> Iterator[ImageSpan]:
        images = self.request.prompt.images
        for i in range(bisect_right(images, start, key=lambda image: image.end), len(images)):
            if images[i].offset >= end:
                return
            yield images[i]

    def page_key(self, page: int) -> bytes:
        """Names all that a full page's KV depends on: the salt, tokens and images up to its end."""
        while len(self._keys) <= page + 1:
            start = (len(self._keys) - 1) * PAGE_SIZE
            tokens = struct.pack(f"{PAGE_SIZE}i", *self.token_ids[start : start + PAGE_SIZE])
            key = hashlib.sha256(self._keys[-1] + tokens)
            for image in self.images_in(start, start + PAGE_SIZE):
                key.update(image.digest + struct.pack("i", image.offset))
            self._keys.append(key.digest())
        return self._keys[page + 1]
