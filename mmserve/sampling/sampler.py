"""Samples tokens on the device. There is no generator state: the noise is a hash of its inputs."""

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

_GREEDY_BELOW = 1e-5  # Dividing by a lower temperature could overflow.
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
# The dtype and the neutral value of each scalar setting.
_SCALARS: dict[str, tuple[type, float]] = {
    "temperature": (np.float32, 0),
    "rng_key": (np.int64, 0),
    "top_k": (np.int32, 0),
    "top_p": (np.float32, 1),
    "min_p": (np.float32, 0),
    "repetition_penalty": (np.float32, 1),
    "frequency_penalty": (np.float32, 0),
    "presence_penalty": (np.float32, 0),
    "min_tokens": (np.int64, 0),
}


def bitmask_words(vocab_size: int) -> int:
    """A grammar's mask has a bit for each token, and one more for the end of the text."""
    return vocab_size // 32 + 1


@dataclass(frozen=True)
class SamplerSettings:
    """How one sequence samples."""

    scalars: dict[str, float]
    biased_ids: NDArray[np.int64]
    biases: NDArray[np.float32]
    stop_ids: NDArray[np.int64]  # those that min_tokens bans
    # Each increment is added at its token id, which gives the initial `Penalties.token_states`.
    seen_ids: NDArray[np.int64]
    state_increments: NDArray[np.int32]

    @classmethod
    def from_request(
        cls,
        request: Request,
        index: int,
        token_ids: NDArray[np.int64],
        stop_ids: NDArray[np.int64],
        biased_ids: NDArray[np.int64],
        biases: NDArray[np.float32],
    ) -> "SamplerSettings":
        """`token_ids` is the prompt, followed after a preemption by the answer so far."""
        params = request.params
        name, temperature = f"{params.seed},{index}".encode(), params.temperature or 0
        scalars = {
            "temperature": temperature if temperature >= _GREEDY_BELOW else 0,
            "rng_key": int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), signed=True),
            "top_k": min(max(params.top_k or 0, 0), 2**31 - 1),
            "top_p": 1 if params.top_p is None else params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            # A grammar's mask enforces min_tokens itself, and gives way if no other token is left.
            "min_tokens": 0 if request.grammar else params.min_tokens,
        }
        seen = {IN_PROMPT: np.zeros(0, np.int64)}
        if request.has_penalties:
            prompt, answer = np.split(token_ids, [len(request.prompt.token_ids)])
            seen = {IN_PROMPT: np.unique(prompt), ONE_USE: answer}
        state_increments = np.repeat(list(seen), list(map(len, seen.values()))).astype(np.int32)
        banned = stop_ids if scalars["min_tokens"] else stop_ids[:0]
        return cls(
            scalars, biased_ids, biases, banned, np.hstack(list(seen.values())), state_increments
        )


class Sampler:
    """Holds each running sequence's settings, indexed by `req_index`.

    For each row of logits, `req_indexes` gives its sequence, and `output_indexes` gives the index
    in the answer of the token to sample.
    """

    def __init__(self, kernels: Kernels, num_reqs: int, vocab_size: int) -> None:
        self._kernels, self._device, self._vocab_size = kernels, kernels.device, vocab_size
        self.settings = {
            name: upload([neutral] * num_reqs, self._device, dtype)
            for name, (dtype, neutral) in _SCALARS.items()
        }
        # A sequence without penalties, bias or min_tokens uses the last row of these two tables,
        # which is all zeros, so that starting it writes nothing of the vocabulary's size.
        self._biases = torch.empty(num_reqs + 1, vocab_size, device=self._device)
        self._token_states = torch.empty_like(self._biases, dtype=torch.int32)
        self._neutral_row = num_reqs
        self._biases[-1].zero_()
        self._token_states[-1].zero_()
        self._table_rows = upload([self._neutral_row] * num_reqs, self._device, np.int64)

    def add_requests(self, settings: dict[int, SamplerSettings]) -> None:
        device, table_rows = self._device, []
        for req_index, new in settings.items():
            needs_own_row = len(new.biases) or len(new.stop_ids) or len(new.state_increments)
            table_rows.append(req_index if needs_own_row else self._neutral_row)
            if needs_own_row:
                biased_ids = upload(new.biased_ids, device)
                self._biases[req_index].zero_().index_copy_(
                    0, biased_ids, upload(new.biases, device)
                )
                seen_ids, state_increments = (
                    upload(new.seen_ids, device),
                    upload(new.state_increments, device),
                )
                states = self._token_states[req_index].zero_()
                states.index_fill_(0, upload(new.stop_ids, device), IS_STOP)
                states.index_add_(0, seen_ids, state_increments)
        req_indexes = upload(list(settings), device, np.int64)
        self._table_rows.index_copy_(0, req_indexes, upload(table_rows, device, np.int64))
        for name, (dtype, _) in _SCALARS.items():
            values = upload([new.scalars[name] for new in settings.values()], device, dtype)
            self.settings[name].index_copy_(0, req_indexes, values)

    def apply_penalties(
        self, logits: Tensor, req_indexes: Tensor, output_indexes: Tensor, drafts: Tensor
    ) -> None:
        """Apply penalties, `logit_bias` and `min_tokens` in place. For `drafts`, see Penalties."""
        kinds = "repetition", "frequency", "presence"
        repetition, frequency, presence = (
            self._read(f"{kind}_penalty", req_indexes) for kind in kinds
        )
        bans_stops = (output_indexes < self._read("min_tokens", req_indexes)).int()
        tables = self._token_states, self._biases, self._table_rows.index_select(0, req_indexes)
        penalties = Penalties(*tables, repetition, frequency, presence, bans_stops, drafts)
        self._kernels.apply_penalties(logits, penalties)

    def count_tokens(self, req_indexes: Tensor, token_ids: Tensor, num_new_tokens: Tensor) -> None:
        """Count `token_ids[i, : num_new_tokens[i]]` toward the penalties of each sequence i.

        Counting incrementally saves a pass over the whole history in every step.
        """
        table_rows = self._table_rows.index_select(0, req_indexes)[:, None]
        is_new = torch.arange(token_ids.shape[1], device=self._device) < num_new_tokens[:, None]
        uses = (is_new & (table_rows != self._neutral_row)).int() * ONE_USE
        flat_indexes = table_rows * self._vocab_size + token_ids
        self._token_states.view(-1).index_add_(0, flat_indexes.flatten(), uses.flatten())

    def apply_bitmasks(self, logits: Tensor, bitmasks: dict[int, NDArray[np.int32]]) -> None:
        """Apply grammar masks in place. The keys of `bitmasks` are rows of `logits`."""
        if bitmasks:
            rows = upload(list(bitmasks), self._device, np.int64)
            self._kernels.apply_bitmask(logits, rows, upload(list(bitmasks.values()), self._device))

    def noise(self, req_indexes: Tensor, output_indexes: Tensor) -> Noise:
        return Noise(
            self._read("temperature", req_indexes),
            self._read("rng_key", req_indexes),
            output_indexes.int(),
        )

    def sample(self, logits: Tensor, req_indexes: Tensor, output_indexes: Tensor) -> Tensor:
        top_k = self._read("top_k", req_indexes).clamp_(max=self._vocab_size)
        filters = Filters(top_k, self._read("top_p", req_indexes), self._read("min_p", req_indexes))
        return self._kernels.sample(logits, self.noise(req_indexes, output_indexes), filters)

    def logprobs(self, logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """The ids and logprobs of each row's sampled token, and then of its `top` likeliest."""
        columns = token_ids[:, None]
        if top:
            best = self._kernels.top_k(logits, min(top, self._vocab_size))
            columns = torch.cat([columns, best], dim=1)
        logprobs = logits.gather(1, columns) - self._kernels.log_sum_exp(logits)[:, None]
        return columns, logprobs.nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)

    def _read(self, name: str, req_indexes: Tensor) -> Tensor:
        return self.settings[name].index_select(0, req_indexes)
