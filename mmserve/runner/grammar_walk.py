"""The host's part in sampling under grammars: which rows of logits get which mask."""

from collections import Counter
from collections.abc import Sequence as Items

import numpy as np
from numpy.typing import NDArray

from mmserve.scheduler.sequence import Sequence
from mmserve.spec.tree import ABSENT

MAX_ROWS_RESAMPLED = 32  # at once, since their logits are copied
_MAX_REDRAWS = 256  # of one token that a grammar rules out, after which the choice is cut off

Bitmasks = dict[int, NDArray[np.int32]]  # by row of the logits
Drafts = tuple[int, ...]


class GrammarWalk:
    """Takes each sequence that has a grammar down the path of its tree that the samples accept."""

    def __init__(
        self,
        sequences: Items[Sequence],
        token_ids: list[list[int]],
        parents: list[list[int]],
        whole_trees: bool,
    ) -> None:
        """With `whole_trees`, every node that the grammar can reach gets its mask at the start.

        That is more work, but a GPU is then still running the decoder, and need not wait later.
        """
        self._sequences, self._whole_trees = sequences, whole_trees
        # For each sequence that is still walking, where it stands and the row of each node.
        self._paths: dict[int, Drafts] = {
            i: () for i, sequence in enumerate(sequences) if sequence.follows_grammar
        }
        self._rows = {i: _rows(token_ids[i], parents[i], i * len(parents[i])) for i in self._paths}
        self._masked: set[int] = set()
        self._redraws = Counter[int]()

    def first_masks(self) -> Bitmasks:
        masks = {}
        for i, rows in self._rows.items():
            sequence = self._sequences[i]
            for path in sequence.matcher.explore(rows if self._whole_trees else ()):
                masks[rows[path]] = sequence.grammar_bitmask(path)
        self._masked.update(masks)
        return masks

    def follow(self, sampled: list[int]) -> Bitmasks:
        """Walk as far as the masked rows reach. Returns the rows to mask and sample again."""
        masks: Bitmasks = {}
        for i in list(self._paths):
            row = self._walk(i, sampled)
            if row is None:
                del self._paths[i]
            elif len(masks) < MAX_ROWS_RESAMPLED:
                masks[row] = self._sequences[i].grammar_bitmask()
        self._masked.update(masks)
        return masks

    def _walk(self, i: int, sampled: list[int]) -> int | None:
        """The row that lacks its mask, or None at the end of the path."""
        sequence, rows = self._sequences[i], self._rows[i]
        while (row := rows[self._paths[i]]) in self._masked:
            if self._redraws[row] < _MAX_REDRAWS and sequence.matcher.rules_out(sampled[row]):
                self._redraws[row] += 1
                self._masked.remove(row)
                break
            sequence.advance_grammar(sampled[row])
            self._paths[i] += (sampled[row],)
            if self._paths[i] not in rows or not sequence.follows_grammar:
                return None
        return row


def _rows(token_ids: list[int], parents: list[int], first_row: int) -> dict[Drafts, int]:
    """A parent comes before its children."""
    paths: list[Drafts] = [()]
    for token_id, parent in zip(token_ids[1:], parents[1:], strict=True):
        paths.append((*paths[parent], token_id))
    return {path: first_row + node for node, path in enumerate(paths) if ABSENT not in path}
