"""The host's part in sampling under grammars: which rows of the logits get which bitmask."""

from collections import Counter
from collections.abc import Sequence

from mmserve.scheduler.grammar_cursor import Bitmask, DraftPath, GrammarCursor
from mmserve.spec.tree import ABSENT

MAX_ROWS_RESAMPLED = 32  # in one round, which bounds the memory for the copy of their logits
_MAX_RESAMPLES = 256  # for one token. If the grammar still rejects it, the sequence is cut off

Bitmasks = dict[int, Bitmask]  # by row of the logits


class GrammarWalk:
    """Advances each grammar down the path of its draft tree that the sampled tokens accept."""

    def __init__(
        self,
        grammars: Sequence[GrammarCursor | None],
        token_ids: list[list[int]],
        parents: list[list[int]],
        whole_trees: bool,
    ) -> None:
        """The first three arguments have one entry for each sequence of the batch.

        With `whole_trees`, every node that the grammar allows gets its mask at the start. That is
        more work for the host, but it overlaps with a GPU's forward pass and saves later waits.
        """
        self._whole_trees = whole_trees
        self._grammars = {i: g for i, g in enumerate(grammars) if g and g.is_active()}
        self._rows = {
            i: _rows_by_path(token_ids[i], parents[i], i * len(parents[i])) for i in self._grammars
        }
        # The accepted path so far, for each sequence that has not reached the end of its own.
        self._paths: dict[int, DraftPath] = dict.fromkeys(self._grammars, ())
        self._masked: set[int] = set()
        self._num_resamples = Counter[int]()

    def first_masks(self) -> Bitmasks:
        masks = {}
        for i, rows in self._rows.items():
            grammar = self._grammars[i]
            for path in grammar.allowed_paths(rows if self._whole_trees else ()):
                masks[rows[path]] = grammar.bitmask(path)
        self._masked.update(masks)
        return masks

    def advance(self, sampled: list[int]) -> Bitmasks:
        """Accept the tokens that were sampled under a mask. Returns the rows to sample again."""
        masks: Bitmasks = {}
        for i in list(self._paths):
            row = self._walk(i, sampled)
            if row is None:
                del self._paths[i]
            elif len(masks) < MAX_ROWS_RESAMPLED:
                masks[row] = self._grammars[i].bitmask()
        self._masked.update(masks)
        return masks

    def _walk(self, i: int, sampled: list[int]) -> int | None:
        """Returns the first row on the path that needs a new mask, or None at the path's end."""
        grammar, rows = self._grammars[i], self._rows[i]
        while (row := rows[self._paths[i]]) in self._masked:
            if self._num_resamples[row] < _MAX_RESAMPLES and grammar.rejects(sampled[row]):
                self._num_resamples[row] += 1
                self._masked.remove(row)
                break
            grammar.accept(sampled[row])
            self._paths[i] += (sampled[row],)
            if self._paths[i] not in rows or not grammar.is_active():
                return None
        return row


def _rows_by_path(token_ids: list[int], parents: list[int], first_row: int) -> dict[DraftPath, int]:
    """The row of the logits for each node of a tree. Parents must come before their children."""
    paths: list[DraftPath] = [()]
    for token_id, parent in zip(token_ids[1:], parents[1:], strict=True):
        paths.append((*paths[parent], token_id))
    return {path: first_row + node for node, path in enumerate(paths) if ABSENT not in path}
