"""All that the engine knows of a request's choices."""

import hashlib
import math
import struct
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmserve.config import PAGE_SIZE
from mmserve.finish import Finisher, GrammarState, StopCriteria
from mmserve.request import MediaSpan, Request, SamplingParams, Token


class SharedParams:
    """The bulky parts of a request's params. Its prompts and choices all share one copy."""

    def __init__(self, params: SamplingParams, stops: StopCriteria) -> None:
        self.stops = stops
        self.stop_ids = np.fromiter(stops.token_ids, np.int64)
        self.biased_ids = np.fromiter(params.logit_bias, np.int64)
        self.biases = np.fromiter(params.logit_bias.values(), np.float32)
        self.new_matcher: Callable[[], Any] | None = None  # set once its grammar has loaded
        # What a choice's grammar masks last took in a step. Until then, it may be anything.
        self.mask_seconds = math.inf


class Choices:
    """The `n` choices of one prompt. Each becomes a Sequence only when the one before it starts."""

    def __init__(self, request: Request, shared: SharedParams) -> None:
        self.request, self.shared = request, shared
        self.open: list[Sequence] = []  # made, and not yet finished
        self.num_made = 0
        salt = request.cache_salt.encode(errors="surrogatepass")
        self.page_keys = [hashlib.sha256(salt).digest()]  # the root, then the prompt's full pages
        # After the prompt, M-RoPE's three positions are all the token's index plus this.
        self.position_offset = 0
        if (positions := request.prompt.positions) is not None:
            self.position_offset = int(positions.max()) + 1 - len(request.prompt.token_ids)

    @property
    def num_unmade(self) -> int:
        return self.request.params.n - self.num_made

    def make_next(self) -> "Sequence":
        self.open.append(Sequence(self, self.num_made))
        self.num_made += 1
        return self.open[-1]


class Sequence:
    """One choice."""

    def __init__(self, choices: Choices, index: int) -> None:
        request, shared = choices.request, choices.shared
        self.choices, self.request, self.index = choices, request, index
        self.client_id = request.client_id or request.id
        self.finisher = Finisher(shared.stops, request.max_tokens)
        self.matcher: Any = shared.new_matcher() if shared.new_matcher else None
        self.mask_seconds = 0.0  # what its masks took in its last step
        self._grammar_states: deque[GrammarState] = deque()  # after tokens not yet appended
        self._unmatched: int | None = None  # a sampled token that the matcher has yet to see
        self.token_ids = array("i", request.prompt.token_ids)
        self.max_length = len(self.token_ids) + request.max_tokens
        self.num_pending = 0  # the most tokens that steps still in flight may add
        self._answer_keys: list[bytes] = []  # of the full pages after the prompt's

        # For fair queuing:
        self.turn = (0.0, 0)  # its virtual finish time, and a tie-break
        self.cost_left = 0  # of the prefill that it was queued for

        # While it runs:
        self.row = -1  # in the runner's tables
        self.pages: list[int] = []
        self.num_shared_tokens = 0  # in pages that came from the prefix cache, never written again
        self.num_computed_tokens = 0  # once it decodes, this lags by up to a page
        self.num_published_pages = 0
        self.is_decoding = False  # all that is left to compute is the token that it sampled last
        self.awaited_image: bytes | None = None  # the digest of one that is not yet encoded

        # For its usage:
        self.num_cached_tokens: int | None = None  # set when it is first admitted
        self.num_steps = 0
        self.num_drafted_tokens = 0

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

    def note_mask_time(self, seconds: float) -> None:
        self.mask_seconds = self.choices.shared.mask_seconds = seconds

    def images_in(self, start: int, end: int) -> Iterator[MediaSpan]:
        images = self.request.prompt.images
        for i in range(bisect_right(images, start, key=lambda image: image.end), len(images)):
            if images[i].offset >= end:
                return
            yield images[i]

    def page_key(self, page: int) -> bytes:
        """Names all that a full page's KV depends on: the salt, tokens and images up to its end."""
        shared, own = self.choices.page_keys, self._answer_keys
        while (next_page := len(shared) - 1 + len(own)) <= page:
            start, end = next_page * PAGE_SIZE, (next_page + 1) * PAGE_SIZE
            key = hashlib.sha256((own or shared)[-1] + self.token_ids[start:end].tobytes())
            for image in self.images_in(start, end):
                key.update(image.digest + struct.pack("i", image.offset))
            (shared if end <= len(self.request.prompt.token_ids) else own).append(key.digest())
        return shared[page + 1] if page + 1 < len(shared) else own[page + 1 - len(shared)]
