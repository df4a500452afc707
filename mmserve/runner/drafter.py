"""What the runner asks of a drafter, and the one that needs no head."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from mmserve.runner.tables import RequestTables, SeqState
from mmserve.spec.ngram import lookup_drafts
from mmserve.spec.tree import DraftTreeConfig, Trees


@dataclass(frozen=True)
class AcceptedTokens:
    """The rows of a pass that now stand in their sequences: a run of rows for each sequence.

    Rows may follow a run's last. They go to slots that will be written again before they are read.
    """

    req_indexes: Tensor
    firsts: Tensor  # the first row of each run
    lasts: Tensor
    token_ids: Tensor  # from here on, one for each row
    slots: Tensor
    indexes: Tensor
    positions_before: Tensor  # [3, rows]: of the token before
    inputs: Tensor
    features: Tensor  # the taps, side by side


class Drafter(Protocol):
    aux_hidden_layers: tuple[int, ...]  # the decoder's features that it reads

    def propose(self, at: SeqState, shape: DraftTreeConfig) -> Trees: ...

    def extend(self, settled: AcceptedTokens) -> None:
        """Called only if it has taps."""


class NgramDrafter:
    aux_hidden_layers: tuple[int, ...] = ()

    def __init__(self, tables: RequestTables) -> None:
        self._tables = tables

    def propose(self, at: SeqState, shape: DraftTreeConfig) -> Trees:
        table, lengths = self._tables.token_ids, at.roots + 1
        return lookup_drafts(table, at.rows, lengths, at.longest, shape.depth, at.max_depths)

    def extend(self, settled: AcceptedTokens) -> None:
        pass
