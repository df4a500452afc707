"""Runs one step on the device, in three stages: draft, run the decoder, and sample.

`Runner.forward` launches the first two and `Runner.sample` the third. Neither waits for the device,
unless a grammar needs the sampled tokens, so the host can work a step ahead.
"""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mmserve.kernels.interface import CacheGroups
from mmserve.kernels.transfer import AsyncHostCopy, AsyncTimer, staged, upload
from mmserve.layers.rope import RopeTable
from mmserve.runner.drafter import AcceptedTokens, Drafter, NgramDrafter
from mmserve.runner.eagle_drafter import EagleDrafter
from mmserve.runner.grammar_walk import GrammarWalk
from mmserve.runner.graphs import Graphs, padded_size
from mmserve.runner.images import ImageEmbeddings
from mmserve.runner.loading import Model
from mmserve.runner.native_trees import NativeEagleDrafter, NativeTables, NativeTreeVerifier
from mmserve.runner.padded_batch import PaddedBatches
from mmserve.runner.prefill import ForwardBatch, PrefillBatch
from mmserve.runner.scheduler_output import SamplingBatch, SamplingFlags, SchedulerOutput
from mmserve.runner.scorer import ScorerOutput, score
from mmserve.runner.states import RecurrentStates, StateSizes
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.runner.verifier import SamplerOutput, TreeVerifier
from mmserve.sampling.sampler import Sampler
from mmserve.scheduler.grammar_cursor import GrammarCursor
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig, Trees, gather_nodes

T = TypeVar("T")
DrafterFactory = Callable[[RequestTables], Drafter]
Grammars = list[GrammarCursor | None]  # one for each sequence. Only rank 0 has them.
# The hidden states after the final norm, and the auxiliary ones if the drafter reads any.
HiddenStates = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class DraftBatch:
    """A draft tree for each sequence of a SamplingBatch. Without drafts, a tree is a bare root."""

    seqs: SeqState
    trees: Trees
    flags: SamplingFlags
    tree_config: DraftTreeConfig = NO_DRAFT
    graph_key: Hashable = None  # None if the batch runs eagerly
    host_trees: AsyncHostCopy | None = None  # the tokens and parents, if a grammar needs them


@dataclass(frozen=True)
class PendingSample:
    """A batch that has been through the decoder, and has yet to sample."""

    drafts: DraftBatch
    hidden_states: Tensor  # one row for each node of each tree
    for_drafter: tuple[Tensor, Tensor] | None = None  # their inputs_embeds and aux_hidden_states


class ForwardOutput(NamedTuple):
    """Each part is None if the step has no such work. The first two have yet to sample."""

    finished_prefills: PendingSample | None
    decodes: PendingSample | None
    scores: ScorerOutput | None = None  # of the prefills that have a Scoring, in their order
    encoder_timer: AsyncTimer | None = None


class Runner:
    """Only the `capture_` methods make CUDA graphs. A step that has no graph runs eagerly."""

    def __init__(
        self,
        model: Model,
        tables: RequestTables,
        patches_per_call: int,
        graphs: Graphs | None = None,
        make_drafter: DrafterFactory | None = None,
        state_sizes: StateSizes | None = None,
    ) -> None:
        """By default, the drafter is the model's head, or n-gram lookup if it has none.

        A hybrid model needs `state_sizes`.
        """
        self._model, self.tables, self._graphs = model, tables, graphs
        config, kernels = model.config.decoder, model.kernels
        self._rope = RopeTable(config.rope, tables.max_length, kernels.device)
        self.sampler = Sampler(kernels, tables.num_reqs, config.vocab_size)
        self._verifier = (
            NativeTreeVerifier(self.sampler, tables, model.ranks)
            if isinstance(tables, NativeTables)
            else TreeVerifier(self.sampler, tables, model.ranks)
        )
        self.drafter = (make_drafter or self._default_drafter)(tables)
        head_shape = model.decoder.num_kv_heads, config.head_dim
        kv = kernels.new_cache(config.num_attention_layers, tables.num_pages, *head_shape)
        self._states = RecurrentStates(model, tables, state_sizes) if state_sizes else None
        self.caches = CacheGroups(kv, self._states.cache if self._states else None)
        self.image_embeddings = ImageEmbeddings(model, patches_per_call)
        # This is the only input of the decode graphs. They read everything else from the tables.
        max_batch_size = padded_size(tables.dummy_req_index)
        self._graph_req_indexes = self._upload([0] * max_batch_size)
        self._captured_decodes: set[tuple[int, DraftTreeConfig]] = set()
        self._padded_batches: PaddedBatches | None = None
        # On a CPU, reading a tensor is free, and the host's work never overlaps with a kernel's.
        self._is_synchronous = tables.device.type == "cpu" and not graphs

    @torch.inference_mode()
    def forward(self, step: SchedulerOutput) -> ForwardOutput:
        """Update the tables, then launch the image encoder, the drafter and the decoder."""
        for slot, adapter in step.adapter_loads:
            assert self._model.adapters
            self._model.adapters.fill(slot, adapter)
        if step.new_requests:
            self.tables.add_requests(step.new_requests)
            self.sampler.add_requests({new.req_index: new.settings for new in step.new_requests})
        if step.new_pages:
            self.tables.add_pages(step.new_pages)
        if self._states:
            self._states.update(step)
        encoder_timer = self._encode_images(step) if step.images or step.image_slices else None
        if step.prefills:
            output = self._forward_mixed(step)
        elif step.decodes.req_indexes:
            output = ForwardOutput(None, self._forward_decode(step.decodes, step.tree_config))
        else:
            output = ForwardOutput(None, None)
        for digest in step.digests_to_drop:
            self.image_embeddings.drop(digest)
        return output._replace(encoder_timer=encoder_timer) if encoder_timer else output

    @torch.inference_mode()
    def sample(
        self, pending: PendingSample, grammars: Iterable[GrammarCursor | None]
    ) -> AsyncHostCopy:
        """Launch the sampling, and the copy of its SamplerOutput to the host.

        `grammars` has an entry for each sequence. In the output, padding may follow the last one.
        """
        cursors = list(grammars) if pending.drafts.flags.grammar else None
        return AsyncHostCopy(*self._run_sample_stage(pending, cursors))

    @torch.inference_mode()
    def execute(self, step: SchedulerOutput) -> None:
        """Run a whole step without reading its results, as workers and the profile run do."""
        output = self.forward(step)
        for pending in filter(None, (output.finished_prefills, output.decodes)):
            self._run_sample_stage(pending)

    @torch.inference_mode()
    def capture_decode(self, batch_size: int, tree_config: DraftTreeConfig) -> None:
        """Capture the three stages of a decode step, on dummy sequences that change nothing."""
        batch = SamplingBatch([self.tables.dummy_req_index] * batch_size, sys.maxsize)
        # Run eagerly first, since kernels cannot compile during a capture.
        self._run_sample_stage(self._forward_decode(batch, tree_config))
        self._captured_decodes.add((batch_size, tree_config))
        self._run_sample_stage(self._forward_decode(batch, tree_config))

    @torch.inference_mode()
    def capture_prefills(self, buckets: list[int], max_path_len: int) -> None:
        """Capture the decoder for each bucket of token counts.

        Call this last. These graphs run while a step holds the results of a draft graph, and a
        graph may overwrite the results of those that were captured after it.
        """
        self._padded_batches = PaddedBatches(self._model, self.tables, buckets, max_path_len)
        for batch in self._padded_batches:
            for graph_key in (None, batch.num_tokens):
                self._run_decoder_stage(batch, "prefill", graph_key)

    def _default_drafter(self, tables: RequestTables) -> Drafter:
        if not (head := self._model.head):
            return NgramDrafter(tables)
        if isinstance(tables, NativeTables):
            return NativeEagleDrafter(head, tables, self.sampler)
        return EagleDrafter(head, tables, self.sampler)

    def _encode_images(self, step: SchedulerOutput) -> AsyncTimer:
        timer = AsyncTimer(self.tables.device)
        if step.images:
            self.image_embeddings.encode(step.images)
        for image_slice in step.image_slices:
            self.image_embeddings.encode_slice(image_slice)
        timer.stop()
        return timer

    def _forward_decode(
        self, decodes: SamplingBatch, tree_config: DraftTreeConfig
    ) -> PendingSample:
        drafts, batch = self._run_draft_stage(decodes, tree_config)
        hidden, aux = self._run_decoder_stage(batch, "decode", drafts.graph_key)
        return PendingSample(drafts, hidden, None if aux is None else (batch.inputs_embeds, aux))

    def _forward_mixed(self, step: SchedulerOutput) -> ForwardOutput:
        """Run the prefills and any decodes in one pass of the decoder."""
        prefills = PrefillBatch(step.prefills, self.tables)
        batch = prefills.forward_batch(self._model, self._rope, self.image_embeddings)
        num_prefill_tokens = batch.num_tokens
        if step.decodes.req_indexes:
            drafts, decode_batch = self._run_draft_stage(step.decodes, step.tree_config)
            batch = batch.with_decodes(decode_batch)
        if self._padded_batches and (padded := self._padded_batches.pad(batch)):
            hidden, aux = self._run_decoder_stage(padded, "prefill", padded.num_tokens)
        else:
            self._plan_attention(batch, replayed=False)
            hidden, aux = self._run_decoder(batch)

        finished_prefills = decodes = scores = None
        if scored := prefills.scored_rows():
            scores = score(self._model.decoder.lm_head, self.sampler, hidden, scored)
        if aux is not None:
            part = slice(num_prefill_tokens)
            self.drafter.extend(prefills.accepted_tokens(batch.inputs_embeds[part], aux[part]))
        if step.decodes.req_indexes:
            # The sampling graph reads the buffers of a decode step, so the states move there.
            part = slice(num_prefill_tokens, batch.num_tokens)
            states = hidden[part], None if aux is None else aux[part]
            decode_hidden, aux = self._states_to_buffers("decode", *states)
            for_drafter = None if aux is None else (decode_batch.inputs_embeds, aux)
            decodes = PendingSample(drafts, decode_hidden, for_drafter)
        if (finished := step.finished_prefills).req_indexes:
            seqs = self.tables.read(self._upload(finished.req_indexes), finished.max_seq_len, 0)
            last_tokens = self._upload([prefills.last_tokens[i] for i in finished.req_indexes])
            roots = DraftBatch(seqs, Trees.chains(seqs.root_ids[:, None]), finished.flags)
            finished_prefills = PendingSample(roots, hidden.index_select(0, last_tokens))
        return ForwardOutput(finished_prefills, decodes, scores)

    # Stage 1: draft.

    def _run_draft_stage(
        self, decodes: SamplingBatch, tree_config: DraftTreeConfig
    ) -> tuple[DraftBatch, ForwardBatch]:
        size = padded_size(len(decodes.req_indexes))
        graph_key = (size, tree_config) if (size, tree_config) in self._captured_decodes else None
        if graph_key:
            padding = [self.tables.dummy_req_index] * (size - len(decodes.req_indexes))
            values = staged(decodes.req_indexes + padding, self.tables.device, np.int64)
            req_indexes = self._graph_req_indexes[:size].copy_(values, non_blocking=True)
        else:
            req_indexes = self._upload(decodes.req_indexes)
        stage = partial(self._draft, req_indexes, decodes.max_seq_len, tree_config)
        seqs, trees, batch = self._run_stage("draft", graph_key, stage)
        drafts = DraftBatch(seqs, trees, decodes.flags, tree_config, graph_key)
        if decodes.flags.grammar and tree_config.depth:
            # The copy is queued before the decoder, so the host can make masks while that runs.
            drafts = replace(drafts, host_trees=AsyncHostCopy(trees.token_ids, trees.parents))
        return drafts, batch

    def _draft(
        self, req_indexes: Tensor, max_seq_len: int, tree_config: DraftTreeConfig
    ) -> tuple[SeqState, Trees, ForwardBatch]:
        seqs = self.tables.read(req_indexes, max_seq_len, tree_config.num_lookahead_slots)
        if tree_config.depth:
            parts = vars(self.drafter.propose(seqs, tree_config)).values()
            trees = Trees(*map(self._model.ranks.broadcast, parts))
            if self._is_synchronous:
                trees = trees.trimmed()
        else:
            trees = Trees.chains(seqs.root_ids[:, None])
        metadata = self.tables.tree_metadata(
            seqs, trees.depths, trees.paths, tree_config, self._rope, seqs.root_positions
        )
        if self._states:
            state_slots = self._states.decode_slots(seqs, trees.depths.shape[1])
            metadata = replace(metadata, state_slots=state_slots)
        if self._model.adapters:
            adapter_slots = seqs.adapter_slots[:, None].expand_as(trees.depths).int().flatten()
            metadata = replace(metadata, adapter_slots=adapter_slots)
        inputs_embeds = self._model.decoder.embed(trees.token_ids.clamp(min=0).flatten())
        return seqs, trees, ForwardBatch(self._to_buffer("decode inputs", inputs_embeds), metadata)

    # Stage 2: the decoder.

    def _run_decoder_stage(
        self, batch: ForwardBatch, name: str, graph_key: Hashable
    ) -> HiddenStates:
        self._plan_attention(batch, replayed=bool(graph_key))
        return self._run_stage(
            name, graph_key, lambda: self._states_to_buffers(name, *self._run_decoder(batch))
        )

    def _plan_attention(self, batch: ForwardBatch, replayed: bool) -> None:
        heads = self._model.decoder.num_heads
        self._model.kernels.plan_attention(
            batch.metadata.attention, self.caches.kv, heads, replayed
        )

    def _run_decoder(self, batch: ForwardBatch) -> HiddenStates:
        aux_layers = self.drafter.aux_hidden_layers
        hidden, aux = self._model.decoder.forward(
            batch.inputs_embeds, self.caches, batch.metadata, batch.deepstack, aux_layers
        )
        return hidden, torch.cat(aux, dim=1) if aux else None

    # Stage 3: sample.

    def _run_sample_stage(
        self, pending: PendingSample, grammars: Grammars | None = None
    ) -> SamplerOutput:
        # With penalties, logprobs or a grammar, sampling runs eagerly. The decoder is still running
        # on the GPU then, which hides the cost of the launches.
        graph_key = pending.drafts.graph_key if pending.drafts.flags == SamplingFlags() else None
        return self._run_stage("sample", graph_key, partial(self._sample, pending, grammars))

    def _sample(self, pending: PendingSample, grammars: Grammars | None) -> SamplerOutput:
        """Sample and verify, commit the accepted path to the caches, and extend the drafter."""
        drafts, seqs = pending.drafts, pending.drafts.seqs
        logits = self._model.decoder.lm_head.logits(pending.hidden_states)
        walk = self._grammar_walk(drafts, grammars) if grammars else None
        output = self._verifier.verify(logits, seqs, drafts.trees, drafts.flags, walk)
        num_seqs, path_len = output.nodes.shape
        depths = torch.arange(path_len, device=logits.device)
        slots = seqs.slots[:, :path_len].contiguous()
        if drafts.tree_config.topk > 1 and path_len > 1:  # A chain's KV is in place already.
            nodes = output.nodes.where(depths < output.num_new_tokens[:, None], depths)
            self._model.kernels.move_slots(self.caches.kv, seqs.slots.gather(1, nodes), slots)
        if self._states:
            self._states.commit(seqs, drafts.trees.depths.shape[1], output)
        if pending.for_drafter:
            inputs_embeds, aux = (
                gather_nodes(values.view(num_seqs, -1, values.shape[1]), output.nodes).flatten(0, 1)
                for values in pending.for_drafter
            )
            first_tokens = torch.arange(0, num_seqs * path_len, path_len, device=logits.device)
            previous_positions = seqs.root_positions[:, None] + depths - 1
            accepted = AcceptedTokens(
                req_indexes=seqs.req_indexes,
                first_tokens=first_tokens,
                last_tokens=first_tokens + output.num_new_tokens - 1,
                token_ids=drafts.trees.token_ids.gather(1, output.nodes).flatten(),
                slots=slots.flatten(),
                token_indexes=(seqs.root_indexes[:, None] + depths).flatten(),
                previous_positions=previous_positions.flatten().expand(3, -1),
                inputs_embeds=inputs_embeds,
                aux_hidden_states=aux,
            )
            self.drafter.extend(accepted)
        return output

    def _grammar_walk(self, drafts: DraftBatch, grammars: Grammars) -> GrammarWalk:
        token_ids = parents = [[0]] * len(grammars)  # Without drafts, each tree is a bare root.
        if drafts.host_trees:
            token_ids, parents = (array.tolist() for array in drafts.host_trees.wait())
        return GrammarWalk(grammars, token_ids, parents, whole_trees=not self._is_synchronous)

    # Graphs and their buffers.

    def _run_stage(self, name: str, graph_key: Hashable, stage: Callable[[], T]) -> T:
        return self._graphs.run((name, graph_key), stage) if self._graphs and graph_key else stage()

    def _to_buffer(self, name: str, values: Tensor) -> Tensor:
        return self._graphs.to_buffer(name, values) if self._graphs else values

    def _states_to_buffers(self, name: str, hidden: Tensor, aux: Tensor | None) -> HiddenStates:
        if aux is not None:
            aux = self._to_buffer(f"{name} aux", aux)
        return self._to_buffer(f"{name} hidden", hidden), aux

    def _upload(self, values: list[int]) -> Tensor:
        return upload(values, self.tables.device, np.int64)
