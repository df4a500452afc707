"""The processes that share one model, and what passes between them during a step.

Weights are sharded by output columns and the results are all-gathered, so each sum stays on one
rank. There is no all-reduce, whose order would follow the number of ranks. The exception is a
matmul that one rank would also split into fixed parts along K: ranks may own those parts. On meta
tensors, the results are allocated and nothing is sent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from mmserve.config import ConfigError, DecoderConfig


def _all_gather(*arguments: Any) -> None:
    # Older releases of torch have only the second name, which newer ones warn of.
    getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)(*arguments)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None  # torch.distributed's

    def split(self, total: int) -> list[int]:
        return _split_evenly(total, self.size)

    def shard(self, sizes: Sequence[int]) -> slice:
        start = sum(sizes[: self.rank])
        return slice(start, start + sizes[self.rank])

    def split_heads(self, config: DecoderConfig) -> tuple[list[int], slice]:
        """Each rank's number of query heads, and this rank's KV heads."""
        heads, kv_heads = config.num_heads, config.num_kv_heads
        if self.size > heads:
            raise ConfigError(f"{heads} attention heads cannot be spread over {self.size} ranks")
        group = heads // kv_heads
        if self.size <= kv_heads:
            sizes = self.split(kv_heads)
            return [size * group for size in sizes], self.shard(sizes)
        # Several ranks hold one KV head, and divide its query heads.
        holders = _split_evenly(self.size, kv_heads)
        kv_head = sum(end <= self.rank for end in accumulate(holders))
        sizes = [size for count in holders for size in _split_evenly(group, count)]
        return sizes, slice(kv_head, kv_head + 1)

    def gather(self, columns: Tensor, sizes: Sequence[int], groups: int = 1) -> Tensor:
        """Every rank's columns, side by side. A row may hold `groups` that are each sharded."""
        if self.size == 1:
            return columns
        if groups > 1:
            return self.gather(columns.view(len(columns) * groups, -1), sizes).view(
                len(columns), -1
            )
        if padding := max(sizes) - columns.shape[1]:  # collectives take only equal sizes
            columns = F.pad(columns, (0, padding))
        parts = zip(self.gather_rows(columns).chunk(self.size), sizes, strict=True)
        return torch.cat([part[:, :size] for part, size in parts], dim=1)

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Every rank's tensor, end to end."""
        gathered = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        if not rows.is_meta:
            _all_gather(gathered, rows, self.group)
        return gathered

    def scatter_parts(self, parts: Tensor) -> Tensor:
        """An all-to-all: sends this rank's partial sums, and gets all parts of some rows."""
        if padding := -parts.shape[1] % self.size:
            parts = F.pad(parts, (0, 0, 0, padding))
        sent = parts.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()
        received = torch.empty_like(sent)
        if not sent.is_meta:
            distributed.all_to_all_single(received, sent, group=self.group)
        return received.flatten(0, 1)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Every draft and sampled token is broadcast, so no two ranks can disagree."""
        if self.size > 1:
            tensor = tensor.contiguous()
            if not tensor.is_meta:
                distributed.broadcast(tensor, source, self.group)
        return tensor

    def min_over_ranks(self, value: int, device: torch.device) -> int:
        if self.size == 1:
            return value
        return int(self.gather(torch.tensor([[value]], device=device), [1] * self.size).min())


SINGLE_RANK = Ranks()


def _split_evenly(total: int, count: int) -> list[int]:
    return [total // count + (i < total % count) for i in range(count)]
