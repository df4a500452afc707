"""Picks tokens on the device. It keeps only settings: the noise is a hash, not a generator."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.kernels.interface import (
    IN_PROMPT,
    IS_STOP,
    ONE_USE,
    Filters,
    Kernels,
    Noise,
    Penalties,
)
from mmserve.kernels.transfer import upload
from mmserve.request import Request

_GREEDY_BELOW = 1e-5  # dividing by less could overflow
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# The settings that are one number: each one's type, and a value that changes nothing.
_COLUMNS: dict[str, tuple[type, float]] = {
    "temperature": (np.float32, 0),
    "stream": (np.int64, 0),
    "top_k": (np.int32, 0),
    "top_p": (np.float32, 1),
    "min_p": (np.float32, 0),
    "repetition_penalty": (np.float32, 1),
    "frequency_penalty": (np.float32, 0),
    "presence_penalty": (np.float32, 0),
    "min_tokens": (np.int64, 0),
}


def bitmask_words(vocab_size: int) -> int:
    """A grammar's mask has one more bit than there are tokens."""
    return vocab_size // 32 + 1


@dataclass(frozen=True)
class Settings:
    """How one sequence samples."""

    numbers: dict[str, float]
    biased_ids: NDArray[np.int64]
    biases: NDArray[np.float32]
    stop_ids: NDArray[np.int64]  # those that min_tokens bans
    # Added up by token, these give the states that `Penalties` reads.
    marked_ids: NDArray[np.int64]
    marks: NDArray[np.int32]

    @classmethod
    def of(
        cls,
        request: Request,
        index: int,
        token_ids: NDArray[np.int64],
        stop_ids: NDArray[np.int64],
        biased_ids: NDArray[np.int64],
        biases: NDArray[np.float32],
    ) -> "Settings":
        """`token_ids` is the prompt, and after a preemption the answer so far."""
        params = request.params
        name, temperature = f"{params.seed},{index}".encode(), params.temperature or 0
        numbers = {
            "temperature": temperature if temperature >= _GREEDY_BELOW else 0,
            "stream": int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), signed=True),
            "top_k": min(max(params.top_k or 0, 0), 2**31 - 1),
            "top_p": 1 if params.top_p is None else params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            # A grammar's mask holds the ban itself, and lifts it where there is no other token.
            "min_tokens": 0 if request.grammar else params.min_tokens,
        }
        marked = {IN_PROMPT: np.zeros(0, np.int64)}
        if request.has_penalties:
            prompt, answer = np.split(token_ids, [len(request.prompt.token_ids)])
            marked = {IN_PROMPT: np.unique(prompt), ONE_USE: answer}
        marks = np.repeat(list(marked), list(map(len, marked.values()))).astype(np.int32)
        banned = stop_ids if numbers["min_tokens"] else stop_ids[:0]
        return cls(numbers, biased_ids, biases, banned, np.hstack(list(marked.values())), marks)


class Sampler:
    """`rows` name sequences by their row in the tables, and `steps` are output indexes."""

    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int) -> None:
        self._kernels, self._device, self._vocab_size = kernels, kernels.device, vocab_size
        self._columns = {
            name: upload([neutral] * num_rows, self._device, dtype)
            for name, (dtype, neutral) in _COLUMNS.items()
        }
        # Most sequences point at the last line of these two, and so never touch their own.
        self._biases = torch.empty(num_rows + 1, vocab_size, device=self._device)
        self._token_states = torch.empty_like(self._biases, dtype=torch.int32)
        self._blank_line = num_rows
        self._biases[-1].zero_()
        self._token_states[-1].zero_()
        self._lines = upload([self._blank_line] * num_rows, self._device, np.int64)

    def admit(self, settings: dict[int, Settings]) -> None:
        device, lines = self._device, []
        for row, own in settings.items():
            needs_line = len(own.biases) or len(own.stop_ids) or len(own.marks)
            lines.append(row if needs_line else self._blank_line)
            if needs_line:
                biased_ids = upload(own.biased_ids, device)
                self._biases[row].zero_().index_copy_(0, biased_ids, upload(own.biases, device))
                marked_ids, marks = upload(own.marked_ids, device), upload(own.marks, device)
                states = self._token_states[row].zero_()
                states.index_fill_(0, upload(own.stop_ids, device), IS_STOP)
                states.index_add_(0, marked_ids, marks)
        rows = upload(list(settings), device, np.int64)
        self._lines.index_copy_(0, rows, upload(lines, device, np.int64))
        for name, (dtype, _) in _COLUMNS.items():
            values = upload([own.numbers[name] for own in settings.values()], device, dtype)
            self._columns[name].index_copy_(0, rows, values)

    def penalise(self, logits: Tensor, rows: Tensor, steps: Tensor, drafts: Tensor) -> None:
        """Apply the penalties, `logit_bias` and `min_tokens` in place. `drafts` as in Penalties."""
        kinds = "repetition", "frequency", "presence"
        repetition, frequency, presence = (self._read(f"{kind}_penalty", rows) for kind in kinds)
        too_soon = (steps < self._read("min_tokens", rows)).int()
        tables = self._token_states, self._biases, self._lines.index_select(0, rows)
        penalties = Penalties(*tables, repetition, frequency, presence, too_soon, drafts)
        self._kernels.apply_penalties(logits, penalties)

    def count_tokens(self, rows: Tensor, token_ids: Tensor, counts: Tensor) -> None:
        """Each answer has gained the first `counts` of its row of tokens.

        Counting as they come spares the penalties a pass over the whole history in every step.
        """
        lines = self._lines.index_select(0, rows)[:, None]
        is_new = torch.arange(token_ids.shape[1], device=self._device) < counts[:, None]
        uses = (is_new & (lines != self._blank_line)).int() * ONE_USE
        places = lines * self._vocab_size + token_ids
        self._token_states.view(-1).index_add_(0, places.flatten(), uses.flatten())

    def mask(self, logits: Tensor, bitmasks: dict[int, NDArray[np.int32]]) -> None:
        """Apply grammars' masks in place, to the rows of `logits` that are their keys."""
        if bitmasks:
            rows = upload(list(bitmasks), self._device, np.int64)
            self._kernels.apply_bitmask(logits, rows, upload(list(bitmasks.values()), self._device))

    def noise(self, rows: Tensor, steps: Tensor) -> Noise:
        return Noise(self._read("temperature", rows), self._read("stream", rows), steps.int())

    def sample(self, logits: Tensor, rows: Tensor, steps: Tensor) -> Tensor:
        top_k = self._read("top_k", rows).clamp_(max=self._vocab_size)
        filters = Filters(top_k, self._read("top_p", rows), self._read("min_p", rows))
        return self._kernels.sample(logits, self.noise(rows, steps), filters)

    def logprobs(self, logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """The ids and logprobs of each row's own token, and then of its `top` likeliest."""
        columns = token_ids[:, None]
        if top:
            best = self._kernels.top_k(logits, min(top, self._vocab_size))
            columns = torch.cat([columns, best], dim=1)
        logprobs = logits.gather(1, columns) - self._kernels.log_sum_exp(logits)[:, None]
        return columns, logprobs.nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)

    def _read(self, name: str, rows: Tensor) -> Tensor:
        return self._columns[name].index_select(0, rows)
