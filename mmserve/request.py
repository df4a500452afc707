"""What goes into the engine and what comes out, as plain data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mmserve.adapter import NO_ADAPTER
from mmserve.reply_format import ReplyFormat, Thinking
from mmserve.request_errors import EngineError, RequestError
from mmserve.sampling_params import SamplingParams

Modality = Literal["image", "video"]
FinishReason = Literal["stop", "length", "abort"]
ReplyFinishReason = FinishReason | Literal["tool_calls"]


@dataclass(frozen=True)
class MediaSpan:
    """One input of the vision encoder, and the placeholder tokens that its embeddings replace.

    That is a whole image or a pair of frames for Qwen, and one tile or frame for SmolVLM.
    """

    offset: int
    num_tokens: int
    digest: bytes  # A hash of everything that the embeddings depend on.
    pixels: NDArray[np.uint8]  # resized and not yet normalised, in the tower's own layout
    grid: tuple[int, int, int]  # time, height and width in patches; time is always 1
    modality: Modality = "image"
    adapter_slot: int = NO_ADAPTER  # The scheduler sets it, if an adapter changes the tower.
    time: int = 0  # Its M-RoPE time, counted from its video's first span.

    @property
    def end(self) -> int:
        return self.offset + self.num_tokens

    @property
    def num_patches(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]  # a list, which admission packs into an array
    images: tuple[MediaSpan, ...] = ()  # in order
    positions: NDArray[np.int32] | None = None  # M-RoPE's [3, tokens]; None means 0, 1, 2, ...
    thinking: Thinking | None = None  # Set for a continued message; else the last tokens tell.

    def continued(self, token_ids: Sequence[int]) -> "Prompt":
        """The tokens get the positions that decoding them would, and are never placeholders."""
        positions = self.positions
        if positions is not None:
            following = positions.max() + 1 + np.arange(len(token_ids), dtype=np.int32)
            positions = np.hstack([positions, np.tile(following, (3, 1))])
        return Prompt([*self.token_ids, *token_ids], self.images, positions)


@dataclass(frozen=True)
class Grammar:
    """Compiled for the model's vocabulary."""

    key: bytes
    data: bytes = field(repr=False)  # xgrammar's serialised form or structural tag, compressed


@dataclass(frozen=True)
class Request:
    """One validated prompt. Its params have a seed, and the model's defaults are filled in."""

    id: str
    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # The effective limit, from the params, the context and the KV cache.
    cache_salt: str = ""
    grammar: Grammar | None = None
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    # The unit of fair scheduling. The prompts of one HTTP request or `LLM` call share it.
    client_id: str = ""
    adapter: str = ""  # a LoRA adapter's name, which the engine looks up when the request arrives

    # The engine reads these for every choice, most of them in every step.
    @cached_property
    def has_penalties(self) -> bool:
        p = self.params
        return bool(p.repetition_penalty != 1 or p.frequency_penalty or p.presence_penalty)

    @cached_property
    def is_plain(self) -> bool:
        """True if it has no penalties, bias, min_tokens, logprobs or grammar."""
        p = self.params
        return not (
            self.has_penalties or p.logit_bias or p.min_tokens or p.logprobs or self.grammar
        )


# Token and Delta are built for each sequence in each step, and frozen=True would triple the cost.
@dataclass(slots=True, unsafe_hash=True)
class Token:
    id: int
    logprob: float | None = None  # the model's own, before temperature, penalties and bias
    top_logprobs: tuple[tuple[int, float], ...] = ()  # (id, logprob), likeliest first
    data: bytes = b""  # The bytes it adds to the text. Empty for an EOS or within a stop string.
    # True for an accepted draft token. That is not part of the answer, so equality ignores it.
    drafted: bool = field(default=False, compare=False)

    def with_data(self, data: bytes) -> "Token":
        return Token(self.id, self.logprob, self.top_logprobs, data, self.drafted)


@dataclass(frozen=True, eq=False)
class PromptLogprobs:
    """A row for each token of a prompt but the first, which has no logprob."""

    logprobs: NDArray[np.float32]  # [tokens - 1]
    ranks: NDArray[np.int32]  # [tokens - 1]: 1 is the likeliest, and ties go to the lowest id
    top_ids: NDArray[np.int32]  # [tokens - 1, alternatives], likeliest first
    top_logprobs: NDArray[np.float32]  # like `top_ids`

    def tokens(self, prompt_ids: Sequence[int], num_top: int | None = None) -> Iterator[Token]:
        """The prompt's tokens from the second on, each with up to `num_top` alternatives."""
        for row, token_id in enumerate(prompt_ids[1:]):
            top_ids, top_logprobs = self.top_ids[row, :num_top], self.top_logprobs[row, :num_top]
            top = zip(top_ids.tolist(), top_logprobs.tolist(), strict=True)
            yield Token(token_id, float(self.logprobs[row]), tuple(top))

    def ranked(
        self, prompt_ids: Sequence[int], num_top: int | None = None
    ) -> Iterator[dict[int, tuple[float, int]]]:
        """For each of `tokens`: the logprob and rank of itself and its alternatives, by id."""
        for row, token in enumerate(self.tokens(prompt_ids, num_top)):
            entry = {token.id: (float(self.logprobs[row]), int(self.ranks[row]))}
            for rank, (top_id, logprob) in enumerate(token.top_logprobs, 1):
                entry.setdefault(top_id, (logprob, rank))
            yield entry

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PromptLogprobs) and all(
            map(np.array_equal, vars(self).values(), vars(other).values())
        )


@dataclass(frozen=True, slots=True)
class Usage:
    completion_tokens: int
    cached_tokens: int
    steps: int  # Forward passes of the target model that produced the tokens.
    accepted_draft_tokens: int
    rejected_draft_tokens: int
    # Times are not part of the answer, so equality ignores them. A preemption's wait counts toward
    # the phase that it interrupts. With max_tokens=0, the prefill lasts until the end.
    queue_seconds: float = field(default=0.0, compare=False)  # from its arrival to its first step
    prefill_seconds: float = field(default=0.0, compare=False)  # from then to its first token
    decode_seconds: float = field(default=0.0, compare=False)  # from then to its end
    # The part of the prefill that the vision encoder spent on this choice's images. A step's
    # encoding time is shared among its images by their work, and a cached image costs nothing.
    # On a GPU it is the device's time, between two events.
    encode_seconds: float = field(default=0.0, compare=False)


OUT_OF_MEMORY = "the GPU ran out of memory while it ran this request"
NAN_LOGITS = "the model's logits are not numbers: check its weights and --dtype"
PAUSED = "the answer was aborted by a pause of the server: send the request again"


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. The last has a finish reason and usage."""

    request_id: str
    index: int
    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    problem: str = ""  # with "abort": one of the three above, or the request's own fault
    num_choices: int = 1  # one abort ends all the choices from `index` on that never started
    stop_reason: str | int | None = None  # the request's stop string or token id that ended it
    prompt_logprobs: PromptLogprobs | None = None  # only in a request's first delta, of any choice

    @property
    def num_finished(self) -> int:
        return self.num_choices if self.finish_reason else 0

    @property
    def error(self) -> Exception:
        """The exception to raise in a caller that is still waiting for an aborted choice."""
        if self.problem in ("", OUT_OF_MEMORY, NAN_LOGITS, PAUSED):
            return EngineError(self.problem or "the request was aborted")
        return RequestError(self.problem)


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends every open choice of a request."""

    request_id: str
    message: str


Event = Delta | Failure


@dataclass(slots=True)
class ToolCallPiece:
    """An increment of one call's arguments. Only a call's first piece has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True)
class ReplyPiece:
    """A Delta's text, split into the fields of a chat message."""

    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCallPiece] = field(default_factory=list)
    finish_reason: ReplyFinishReason | None = None


@dataclass(frozen=True)
class EngineInfo:
    device: str
    kernels: str
    dtype: str  # of the KV cache
    products: str  # The matmul's dtype. The name is public, as a label of the info metric.
    draft: str
    max_model_len: int
    max_total_tokens: int
    device_name: str = ""  # the GPU's model, or the CPU's architecture
    threads: int = 1  # of each rank
    instruction_set: str = ""  # the build of the CPU kernels, if they are in use

    @property
    def capacity(self) -> int:
        """The most tokens that one sequence can have."""
        return min(self.max_model_len, self.max_total_tokens)


@dataclass
class EngineStats:
    """Gauges as of the last step, and counters since the start."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # the share of pages that running requests hold
    num_steps: int = 0
    num_preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
