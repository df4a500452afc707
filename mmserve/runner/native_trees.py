"""Builds and verifies draft trees in C++ (csrc/trees.h), for the CPU.

The classes that these extend do the same work in hundreds of small tensor operations. A CUDA graph
launches those at no cost, but on a CPU they would be a third of a small model's step. Both give
the same trees and tokens.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmserve.distributed.ranks import Ranks
from mmserve.kernels.interface import AttentionBatch, AttentionMetadata
from mmserve.kernels.native import address, pack_struct
from mmserve.layers.rope import RopeTable
from mmserve.runner.eagle_drafter import EagleDrafter
from mmserve.runner.grammar_walk import GrammarWalk
from mmserve.runner.scheduler_output import SamplingFlags
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.runner.verifier import SamplerOutput, TreeVerifier
from mmserve.sampling.sampler import Sampler
from mmserve.spec.head import DraftHead
from mmserve.spec.tree import DraftTreeConfig, Trees

_CANDIDATE_WORDS = 2  # the size of a TreeSearch::Candidate, in 64-bit words


def _longs(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64)


def _ints(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32)


def _struct(tensors: Any, *sizes: int) -> bytes:
    """The tensors' addresses, then the sizes. The tensors must be contiguous, and outlive it."""
    return pack_struct(*map(Tensor.data_ptr, tensors), *sizes)


def _settings_struct(sampler: Sampler) -> bytes:
    return _struct(map(sampler.settings.get, ("temperature", "rng_key", "top_k", "top_p", "min_p")))


@dataclass(frozen=True)
class _SeqState(SeqState):
    struct: bytes  # so that no call has to build one


def _seqs_struct(seqs: SeqState) -> bytes:
    assert isinstance(seqs, _SeqState)
    return seqs.struct


class NativeTables(RequestTables):
    def __init__(self, extension: Any, max_num_seqs: int, max_length: int, num_pages: int) -> None:
        super().__init__(max_num_seqs, max_length, num_pages, torch.device("cpu"))
        self.extension = extension
        tensors = self.pages, self.token_ids, *self._scalars
        self.struct = _struct(tensors, self.pages.shape[1], self.dummy_req_index)

    def read(self, req_indexes: Tensor, max_seq_len: int, num_lookahead_slots: int) -> SeqState:
        count = req_indexes.shape[0]
        scalars, slots = _longs(6, count).unbind(), _ints(count, 1 + num_lookahead_slots)
        struct = _struct((req_indexes, *scalars, slots), *slots.shape)
        self.extension.read_tables(self.struct, struct)
        roots, root_ids, positions, output_indexes, max_depths, adapter_slots = scalars
        return _SeqState(
            req_indexes=req_indexes,
            root_indexes=roots,
            root_ids=root_ids,
            root_positions=positions,
            output_indexes=output_indexes,
            max_depths=max_depths,
            slots=slots,
            max_seq_len=max_seq_len,
            adapter_slots=adapter_slots,
            struct=struct,
        )

    def tree_metadata(
        self,
        seqs: SeqState,
        depths: Tensor,
        paths: Tensor,
        tree_config: DraftTreeConfig,
        rope: RopeTable,
        root_positions: Tensor,
        first_slot: int = 0,
        shift: int = 0,
    ) -> AttentionMetadata:
        depths, paths = depths.contiguous(), paths.contiguous()
        num_seqs, num_nodes, path_len = paths.shape
        rows, rotary_dim = num_seqs * num_nodes, rope.table.shape[1]
        cos_sin, slots = torch.empty(rows, rotary_dim), _ints(rows)
        batch = AttentionBatch(
            query_starts=_ints(num_seqs + 1),
            req_indexes=_ints(num_seqs),
            page_table=self.pages,
            lengths=_ints(rows),
            tree_starts=_ints(num_seqs),
            # A chain has no paths. The address of an empty tensor is 0, which tells C++ so.
            paths=_ints(rows, path_len if tree_config.topk > 1 else 0),
            max_query_len=num_nodes,
            first_key=shift,
        )
        indexes = batch.query_starts, batch.req_indexes, batch.lengths, batch.tree_starts
        self.extension.tree_metadata(
            _seqs_struct(seqs),
            *(address(depths, torch.int64), address(paths, torch.int64), num_nodes, path_len),
            first_slot,
            *(address(root_positions, torch.int64), -shift, address(rope.table), rotary_dim),
            _struct((cos_sin, slots, *indexes, batch.paths)),
        )
        return AttentionMetadata(cos_sin, slots, batch)


class _Frontier:
    """The nodes that the head runs at one depth, with the states of their parents."""

    def __init__(
        self, num_seqs: int, width: int, depth: int, first_slot: int, states: Tensor
    ) -> None:
        self.width, self.first_slot, self.states = width, first_slot, states
        self.token_ids, self._candidate_ids = _longs(num_seqs * width), _longs(num_seqs * width)
        self.depths, self.paths = _longs(num_seqs, width), _longs(num_seqs, width, depth + 1)
        tensors = self.token_ids, self._candidate_ids, self.depths, self.paths, states
        self.struct = _struct(tensors, width, first_slot)


class NativeEagleDrafter(EagleDrafter):
    def __init__(self, head: DraftHead, tables: NativeTables, sampler: Sampler) -> None:
        super().__init__(head, tables, sampler)
        self._extension, self._settings = tables.extension, _settings_struct(sampler)

    def propose(self, seqs: SeqState, tree_config: DraftTreeConfig) -> Trees:
        extension, seqs_struct = self._extension, _seqs_struct(seqs)
        vocabulary = self._head.token_ids
        num_seqs, vocab_size = seqs.slots.shape[0], vocabulary.shape[0]
        capacity, num_candidates = 1 + tree_config.depth * tree_config.topk**2, 1
        candidates = _longs(num_seqs, capacity, _CANDIDATE_WORDS)

        def search() -> bytes:
            return _struct([candidates], capacity, num_candidates)

        frontier = _Frontier(num_seqs, 1, 0, 0, self.last_states.index_select(0, seqs.req_indexes))
        extension.start_trees(search(), seqs_struct, frontier.struct)
        for depth in range(tree_config.depth):
            last, k = frontier, min(tree_config.width(depth), vocab_size)
            metadata = self._metadata(seqs, tree_config, last.depths, last.paths, last.first_slot)
            embeddings = self._head.embed(last.token_ids)
            states, logits = self._head.step(last.states, embeddings, self.cache, metadata)
            scored = address(logits), address(vocabulary, torch.int32), vocab_size, k
            extension.add_children(search(), seqs_struct, self._settings, last.struct, *scored)
            if depth + 1 < tree_config.depth:
                width, size = min(tree_config.width(depth), last.width * k), states.shape[1]
                first_slot = last.first_slot + last.width
                inputs = torch.empty(num_seqs * width, size)
                frontier = _Frontier(num_seqs, width, depth + 1, first_slot, inputs)
                parents = last.struct, k, address(states), size
                extension.advance_frontier(search(), num_seqs, *parents, frontier.struct)
            num_candidates += last.width * k

        shape = num_seqs, min(tree_config.num_tokens, num_candidates)
        tensors = *_longs(3, *shape).unbind(), _longs(*shape, tree_config.depth + 1)
        extension.finish_trees(search(), seqs_struct, _struct(tensors, *tensors[-1].shape[1:]))
        return Trees(*tensors)


class NativeTreeVerifier(TreeVerifier):
    def __init__(self, sampler: Sampler, tables: NativeTables, ranks: Ranks) -> None:
        super().__init__(sampler, tables, ranks)
        self._extension, self._tables_struct = tables.extension, tables.struct
        self._settings = _settings_struct(sampler)

    def verify(
        self,
        logits: Tensor,
        seqs: SeqState,
        trees: Trees,
        flags: SamplingFlags,
        walk: GrammarWalk | None,
    ) -> SamplerOutput:
        # Penalties, grammars, logprobs and other ranks all come between sampling and matching.
        if walk or flags != SamplingFlags() or self._ranks.size > 1:
            return super().verify(logits, seqs, trees, flags, walk)
        num_seqs, num_nodes, path_len = trees.paths.shape
        tensors = [tensor.contiguous() for tensor in vars(trees).values()]
        output = SamplerOutput(
            num_new_tokens=_longs(num_seqs),
            num_drafts=_longs(num_seqs),
            nodes=_longs(num_seqs, path_len),
            token_ids=_longs(num_seqs, path_len, 1),
            logprobs=torch.empty(0),
        )
        self._extension.verify_trees(
            *(self._tables_struct, _seqs_struct(seqs), self._settings),
            _struct(tensors, num_nodes, path_len),
            *(address(logits), logits.shape[1]),
            _struct(output[:4]),
        )
        return output
