"""An AttentionBatch as the index arrays and masks of FlashInfer's paged layout."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import AttentionBatch
from mmserve.kernels.transfer import AsyncHostCopy, upload

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class PagedLayout:
    """All int32. FlashInfer plans from the first three, so they stay on the host."""

    query_starts: Tensor  # [sequences + 1]
    page_starts: Tensor  # [sequences + 1], into `pages`
    last_page_lengths: Tensor  # [sequences], from 1 to PAGE_SIZE
    pages: Tensor
    mask: Tensor | None  # each sequence's [rows, keys] booleans, end to end; None is causal


class HostBatch:
    """Waits for the device, and reads a batch from it. The page table stays there."""

    def __init__(self, batch: AttentionBatch) -> None:
        self._page_table = batch.page_table
        arrays = AsyncHostCopy(
            batch.query_starts, batch.req_indexes, batch.lengths, batch.tree_starts, batch.paths
        ).wait()
        starts, self._req_indexes, lengths, tree_starts, self._paths = (
            array.astype(np.int64) for array in arrays
        )
        self._first_rows, self._row_counts = starts[:-1], np.diff(starts)
        sequence = np.repeat(np.arange(len(self._first_rows)), self._row_counts)

        # A row sees the indexes below its prefix, and then those on its path.
        self._prefixes = np.minimum(lengths, tree_starts[sequence])
        positions = self._prefixes[:, None] + np.arange(self._paths.shape[1])
        self._on_path = positions < lengths[:, None]
        ends = np.where(self._on_path, self._paths + 1, 0).max(axis=1, initial=0)
        self._key_counts = np.ones_like(self._first_rows)  # even padding must have a key
        np.maximum.at(self._key_counts, sequence, np.maximum(self._prefixes, ends))

        rows_after = starts[1:][sequence] - 1 - np.arange(len(lengths))
        is_causal = lengths == self._key_counts[sequence] - rows_after
        is_causal &= ~(self._on_path & (self._paths != positions)).any(axis=1)
        self.needs_mask = np.isin(np.arange(len(self._first_rows)), sequence[~is_causal])

    def rows(self, sequences: Integers) -> Integers:
        return _runs(self._first_rows[sequences], self._row_counts[sequences])

    def layout(self, sequences: Integers, masked: bool) -> PagedLayout:
        key_counts, device = self._key_counts[sequences], self._page_table.device
        page_counts = -(-key_counts // PAGE_SIZE)
        req_indexes = np.repeat(self._req_indexes[sequences], page_counts)
        columns = _runs(np.zeros_like(page_counts), page_counts)
        return PagedLayout(
            query_starts=torch.from_numpy(_starts(self._row_counts[sequences])).int(),
            page_starts=torch.from_numpy(_starts(page_counts)).int(),
            last_page_lengths=torch.from_numpy((key_counts - 1) % PAGE_SIZE + 1).int(),
            pages=self._page_table[upload(req_indexes, device), upload(columns, device)],
            mask=upload(self._mask(sequences), device) if masked else None,
        )

    def _mask(self, sequences: Integers) -> NDArray[np.bool_]:
        rows = self.rows(sequences)
        widths = np.repeat(self._key_counts[sequences], self._row_counts[sequences])
        starts, prefixes = _starts(widths), self._prefixes[rows]
        mask = np.ones(starts[-1], np.bool_)
        mask[_runs(starts[:-1] + prefixes, widths - prefixes)] = False
        mask[(starts[:-1, None] + self._paths[rows])[self._on_path[rows]]] = True
        return mask


def _starts(counts: Integers) -> Integers:
    """Where runs of these lengths start when laid end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)])


def _runs(firsts: Integers, counts: Integers) -> Integers:
    """Each range(first, first + count), end to end."""
    starts = _starts(counts)
    return np.arange(starts[-1], dtype=np.int64) + np.repeat(firsts - starts[:-1], counts)
