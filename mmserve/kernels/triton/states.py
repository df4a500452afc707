"""The layout of Gated DeltaNet's states, and of what its kernels pass to each other.

A head's recurrent state is [value_dim, key_dim]. A draft row keeps its raw q, k, v, b and a.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from mmserve.config import ConfigError, DeltaNetConfig
from mmserve.kernels import interface
from mmserve.kernels.interface import StateCache

READ, WRITE, SNAPSHOT, DRAFT = map(
    tl.constexpr, (interface.READ, interface.WRITE, interface.SNAPSHOT, interface.DRAFT)
)
STATE_COLUMNS = tl.constexpr(interface.STATE_COLUMNS)
# The columns of `Tokens.gates`. The last is padding.
DECAY, BETA, Q_DOT_K, _, GATE_COLUMNS = map(tl.constexpr, range(5))
MAX_HEAD_DIM = 256  # A program holds whole heads in registers.


class Tokens(NamedTuple):
    """All that the recurrence reads of each row, in float32."""

    qkv: Tensor  # [rows, conv_width], convolved, with q and k normed
    gates: Tensor  # [rows, value heads, GATE_COLUMNS]


class Sequences(NamedTuple):
    """Sequence s owns the rows from starts[s] to ends[s]. The rest is as in `AttentionBatch`."""

    starts: Tensor
    ends: Tensor
    state_slots: Tensor  # [rows, STATE_COLUMNS]
    trees: tuple[Tensor, Tensor, Tensor] | None = None  # lengths, tree_starts, paths
    max_query_len: int = 1


def new_states(
    config: DeltaNetConfig,
    layers: int,
    slots: int,
    draft_rows: int,
    device: torch.device,
    dtype: torch.dtype,
) -> StateCache:
    if max(config.key_dim, config.value_dim) > MAX_HEAD_DIM:
        raise ConfigError(
            f"the triton kernels take Gated DeltaNet heads of at most {MAX_HEAD_DIM}, not keys of "
            f"{config.key_dim} and values of {config.value_dim}"
        )
    heads, draft_width = config.num_value_heads, config.input_width - config.output_width
    recurrent = torch.empty(
        (slots, layers, heads, config.key_dim * config.value_dim),
        dtype=torch.float32,
        device=device,
    )
    conv = recurrent.new_empty((slots, layers, config.conv_size - 1, config.conv_width))
    # Padded to 16 bytes, so that every layer has the same alignment, and so the same binary.
    drafts = recurrent.new_empty((layers, draft_rows, draft_width + -draft_width % 8), dtype=dtype)
    return StateCache(recurrent, conv, drafts, config)
