"""The engine's state for a request: a SequenceGroup for each prompt, a Sequence for each choice."""

import hashlib
import math
import struct
import time
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mmserve.adapter import NO_ADAPTER, Adapter
from mmserve.config import PAGE_SIZE
from mmserve.finish import Finisher, StopCriteria
from mmserve.request import MediaSpan, Request, Token
from mmserve.sampling_params import SamplingParams
from mmserve.scheduler.grammar_cursor import GrammarCursor, GrammarMatcher
from mmserve.scheduler.prompt_scores import PromptScores
from mmserve.scheduler.timeline import Timeline


class SharedParams:
    """The bulky parts of a request's params. Its prompts and choices all share one copy."""

    def __init__(self, params: SamplingParams, stops: StopCriteria) -> None:
        self.stops = stops
        self.stop_ids = np.fromiter(stops.token_ids, np.int64)
        self.biased_ids = np.fromiter(params.logit_bias, np.int64)
        self.biases = np.fromiter(params.logit_bias.values(), np.float32)
        self.new_matcher: Callable[[], GrammarMatcher] | None = None  # set once the grammar loads
        # How long a choice's grammar masks last took in a step. Until measured, assume the worst.
        self.mask_seconds = math.inf


class SequenceGroup:
    """The `n` choices of one prompt.

    A choice's Sequence is created only when the one before it starts to run, so memory follows
    what is running and not `n`.
    """

    def __init__(
        self, request: Request, shared: SharedParams, adapter: Adapter | None = None
    ) -> None:
        if adapter and adapter.changes_tower:
            request = _with_own_images(request, adapter)
        self.request, self.shared, self.adapter = request, shared, adapter
        self.unfinished: list[Sequence] = []  # of those that have been created
        self.num_created = 0
        self.arrival = time.perf_counter()
        self.scores: PromptScores | None = None  # until its first delta takes them
        if (top := request.params.prompt_logprobs) is not None:
            self.scores = PromptScores(len(request.prompt.token_ids), int(top))
        salt = request.cache_salt.encode(errors="surrogatepass")
        # The root of the hash chain, and then the keys of the prompt's full pages.
        self.page_keys = [hashlib.sha256(salt).digest()]
        if adapter:
            self.page_keys[0] = hashlib.sha256(self.page_keys[0] + adapter.digest).digest()
        # After the prompt, M-RoPE's three positions are all the token's index plus this.
        self.position_offset = 0
        if (positions := request.prompt.positions) is not None:
            self.position_offset = int(positions.max()) + 1 - len(request.prompt.token_ids)

    @property
    def num_uncreated(self) -> int:
        return self.request.params.n - self.num_created

    @property
    def next_row_to_score(self) -> int | None:
        return self.scores.next_row if self.scores else None

    def create_next(self) -> "Sequence":
        self.unfinished.append(Sequence(self, self.num_created))
        self.num_created += 1
        return self.unfinished[-1]


def _with_own_images(request: Request, adapter: Adapter) -> Request:
    """The encoder cache must not share the embeddings that this adapter changes."""
    images = tuple(
        replace(image, digest=hashlib.sha256(image.digest + adapter.digest).digest())
        for image in request.prompt.images
    )
    return replace(request, prompt=replace(request.prompt, images=images))


class Sequence:
    """One choice of one prompt."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        request, shared = group.request, group.shared
        self.group, self.request, self.index = group, request, index
        self.client_id = request.client_id or request.id
        self.finisher = Finisher(shared.stops, request.max_tokens)
        self.grammar: GrammarCursor | None = None
        if shared.new_matcher:
            self.grammar = GrammarCursor(shared.new_matcher(), self.finisher)
        self.mask_seconds = 0.0  # how long its grammar masks took in its last step
        self.token_ids = array("i", request.prompt.token_ids)
        self.max_length = len(self.token_ids) + request.max_tokens
        self.num_pending_tokens = 0  # the most tokens that the steps in flight may append
        self._answer_keys: list[bytes] = []  # of the full pages after the prompt's

        # For fair queuing:
        self.priority = (0.0, 0)  # its virtual finish time and a tie-break; the lowest runs first
        self.remaining_cost = 0  # of the prefill that it was queued for

        # While it runs:
        self.req_index = -1  # its entry in the runner's tables, or -1 while it waits
        self.pages: list[int] = []
        # For a hybrid model: the slot of its recurrent state, and of the snapshot it starts from.
        self.state_slot = self.snapshot_slot = -1
        self.adapter_slot = NO_ADAPTER
        self.num_shared_tokens = 0  # in pages from the prefix cache, which it never writes
        self.num_computed_tokens = 0  # Once it decodes, this lags by up to a page.
        self.num_published_pages = 0  # that have been offered to the prefix cache
        self.is_decoding = False  # True once only its last sampled token is left to compute
        self.awaited_image: bytes | None = None  # the digest of the image that holds up its prefill

        # For its usage:
        self.num_cached_tokens: int | None = None  # set when it is first admitted
        self.num_steps = 0
        self.num_drafted_tokens = 0
        self.timeline = Timeline(group.arrival)

    @property
    def has_output(self) -> bool:
        return self.finisher.num_tokens > 0

    def append(self, token: Token) -> None:
        self.token_ids.append(token.id)
        self.finisher.feed(token, self.grammar.pop_state() if self.grammar else "open")

    def note_mask_time(self, seconds: float) -> None:
        self.mask_seconds = self.group.shared.mask_seconds = seconds

    def images_in(self, start: int, end: int) -> Iterator[MediaSpan]:
        """The images that overlap the tokens [start, end)."""
        images = self.request.prompt.images
        for i in range(bisect_right(images, start, key=lambda image: image.end), len(images)):
            if images[i].offset >= end:
                return
            yield images[i]

    def page_key(self, page: int) -> bytes:
        """Hashes the salt, the adapter, and the tokens and spans up to a full page's end."""
        prompt_keys, answer_keys = self.group.page_keys, self._answer_keys
        while (next_page := len(prompt_keys) - 1 + len(answer_keys)) <= page:
            start, end = next_page * PAGE_SIZE, (next_page + 1) * PAGE_SIZE
            parent_key = (answer_keys or prompt_keys)[-1]
            key = hashlib.sha256(parent_key + self.token_ids[start:end].tobytes())
            for image in self.images_in(start, end):
                key.update(image.digest + struct.pack("ii", image.offset, image.time))
            is_in_prompt = end <= len(self.request.prompt.token_ids)
            (prompt_keys if is_in_prompt else answer_keys).append(key.digest())
        if page + 1 < len(prompt_keys):
            return prompt_keys[page + 1]
        return answer_keys[page + 1 - len(prompt_keys)]
