"""Picks tokens on the device. It keeps only settings: the noise is a hash, not a generator."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.kernels.interface import Filters, Kernels, Noise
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


@dataclass(frozen=True)
class Settings:
    """How one sequence samples."""

    numbers: dict[str, float]
    biased_ids: NDArray[np.int64]
    biases: NDArray[np.float32]
    stop_ids: list[int]  # banned until `min_tokens`

    @classmethod
    def of(cls, request: Request, index: int, stop_ids: Collection[int]) -> "Settings":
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
        return cls(numbers, *request.bias_arrays, list(stop_ids))


@dataclass(frozen=True)
class Past:
    """The tokens before each node of a batch's trees."""

    history: Tensor  # [sequences, any]
    lengths: Tensor
    prompt_lengths: Tensor
    drafts: Tensor  # [sequences, nodes, any]: those on the node's path, the rest negative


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
        self._stops = torch.empty_like(self._biases, dtype=torch.bool)
        self._blank_line = num_rows
        self._biases[-1].zero_()
        self._stops[-1].zero_()
        self._lines = upload([self._blank_line] * num_rows, self._device, np.int64)

    def admit(self, settings: dict[int, Settings]) -> None:
        device, lines = self._device, []
        for row, own in settings.items():
            needs_line = len(own.biases) or own.numbers["min_tokens"]
            lines.append(row if needs_line else self._blank_line)
            if needs_line:
                biased_ids = upload(own.biased_ids, device)
                self._biases[row].zero_().index_copy_(0, biased_ids, upload(own.biases, device))
                self._stops[row].zero_().index_fill_(0, upload(own.stop_ids, device, np.int64), 1)
        rows = upload(list(settings), device, np.int64)
        self._lines.index_copy_(0, rows, upload(lines, device, np.int64))
        for name, (dtype, _) in _COLUMNS.items():
            values = upload([own.numbers[name] for own in settings.values()], device, dtype)
            self._columns[name].index_copy_(0, rows, values)

    def penalise(self, logits: Tensor, rows: Tensor, past: Past) -> None:
        """Edit [sequences, nodes, vocabulary] in place, as `bias` does.

        Each operation rounds once and sums only integers, so its bits are the same anywhere.
        """
        places = torch.arange(past.history.shape[1], device=self._device)
        known = places < past.lengths[:, None]
        answered = known & (places >= past.prompt_lengths[:, None])
        zeros = torch.zeros_like(logits[:, 0], dtype=torch.int32)
        seen = zeros.scatter_add(1, past.history, known.int()) > 0
        counts = zeros.scatter_add_(1, past.history, answered.int())
        counts = counts[:, None].repeat(1, logits.shape[1], 1)
        counts.scatter_add_(2, past.drafts.clamp(min=0), (past.drafts >= 0).int())
        present = counts > 0
        repetition, frequency, presence = (
            self._read(f"{kind}_penalty", rows)[:, None, None]
            for kind in ("repetition", "frequency", "presence")
        )
        factors = repetition.where(present | seen[:, None], 1)
        torch.where(logits > 0, logits / factors, logits * factors, out=logits)
        logits -= (counts * frequency).add_(present * presence)

    def bias(self, logits: Tensor, rows: Tensor, steps: Tensor) -> None:
        """Apply `logit_bias` and `min_tokens`."""
        lines = self._lines.index_select(0, rows)
        logits += self._biases.index_select(0, lines)[:, None]
        too_soon = steps < self._read("min_tokens", rows)[:, None]
        banned = too_soon[:, :, None] & self._stops.index_select(0, lines)[:, None]
        logits.masked_fill_(banned, -math.inf)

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
