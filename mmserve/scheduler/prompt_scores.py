"""Collects a prompt's logprobs from the steps that compute its chunks.

Row i comes from the hidden state of token i, and scores token i + 1. The choices of a prompt share
one collector, so each row is scored once, by whichever choice computes it first.
"""

import numpy as np
from numpy.typing import NDArray

from mmserve.request import PromptLogprobs

NO_RANK = 0  # stands for the rank where the logits are NaN or infinite


class PromptScores:
    def __init__(self, prompt_length: int, top: int) -> None:
        self.top, self.is_broken = top, False
        self._num_rows = prompt_length - 1
        self._num_scheduled = self._num_received = 0
        self._arrays: PromptLogprobs | None = None

    @property
    def next_row(self) -> int | None:
        """The first row that no step has been given, or None if there is none left."""
        return self._num_scheduled if self._num_scheduled < self._num_rows else None

    def schedule(self, end: int) -> range:
        """The rows for a chunk that ends here. It must not have started after `next_row`."""
        rows = range(self._num_scheduled, min(end, self._num_rows))
        self._num_scheduled += len(rows)
        return rows

    def rewind(self) -> None:
        """After a step failed, its rows must be scheduled again."""
        self._num_scheduled = self._num_received

    def receive(
        self, top_ids: NDArray[np.int32], logprobs: NDArray[np.float32], ranks: NDArray[np.int32]
    ) -> None:
        """The next rows of a ScorerOutput, which may have more alternatives than were asked for."""
        arrays, rows = self.arrays(), slice(self._num_received, self._num_received + len(ranks))
        arrays.logprobs[rows], arrays.ranks[rows] = logprobs[:, 0], ranks
        arrays.top_ids[rows] = top_ids[:, : self.top]
        arrays.top_logprobs[rows] = logprobs[:, 1 : 1 + self.top]
        self._num_received = rows.stop
        self.is_broken |= NO_RANK in ranks

    def arrays(self) -> PromptLogprobs:
        """They are allocated on first use, so that a prompt costs nothing while it waits."""
        if not self._arrays:
            rows, table = self._num_rows, (self._num_rows, self.top)
            self._arrays = PromptLogprobs(
                logprobs=np.empty(rows, np.float32),
                ranks=np.empty(rows, np.int32),
                top_ids=np.empty(table, np.int32),
                top_logprobs=np.empty(table, np.float32),
            )
        return self._arrays
