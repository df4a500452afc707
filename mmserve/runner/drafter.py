"""The interface of a drafter, and the n-gram drafter, which needs no model."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from mmserve.runner.tables import RequestTables, SeqState
from mmserve.spec.ngram import lookup_drafts
from mmserve.spec.tree import DraftTreeConfig, Trees


@dataclass(frozen=True)
class AcceptedTokens:
    """The tokens of a forward pass that became part of their sequences, packed by sequence.

    Padding may follow a sequence's last token. It is harmless, because its KV slots are written
    again before anything reads them.
    """

    # One value for each sequence:
    req_indexes: Tensor
    first_tokens: Tensor  # where its tokens start in the tensors below
    last_tokens: Tensor
    # One value for each token:
    token_ids: Tensor
    slots: Tensor
    token_indexes: Tensor  # the token's index in its sequence
    previous_positions: Tensor  # [3, tokens]: the RoPE position of the token before it
    inputs_embeds: Tensor
    aux_hidden_states: Tensor  # those of `Drafter.aux_hidden_layers`, concatenated


class Drafter(Protocol):
    aux_hidden_layers: tuple[int, ...]  # the decoder layers whose hidden states it reads

    def propose(self, seqs: SeqState, tree_config: DraftTreeConfig) -> Trees: ...

    def extend(self, accepted: AcceptedTokens) -> None:
        """Take in the accepted tokens. This is called only if there are `aux_hidden_layers`."""


class NgramDrafter:
    aux_hidden_layers: tuple[int, ...] = ()

    def __init__(self, tables: RequestTables) -> None:
        self._tables = tables

    def propose(self, seqs: SeqState, tree_config: DraftTreeConfig) -> Trees:
        return lookup_drafts(
            self._tables.token_ids,
            seqs.req_indexes,
            seqs.root_indexes + 1,
            seqs.max_seq_len,
            tree_config.depth,
            seqs.max_depths,
        )

    def extend(self, accepted: AcceptedTokens) -> None:
        pass
