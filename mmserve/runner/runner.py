"""One step on the device: draft, run the decoder, then sample, match and settle.

Nothing here waits for the device, grammars aside, so the host can be a step ahead.
"""

import sys
from collections.abc import Callable, Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mmserve.kernels.interface import AttentionMetadata
from mmserve.kernels.transfer import AsyncHostCopy, staged, upload
from mmserve.layers.rope import RopeTable
from mmserve.runner.drafter import AcceptedTokens, Drafter, NgramDrafter
from mmserve.runner.eagle_drafter import EagleDrafter
from mmserve.runner.grammar_walk import GrammarWalk
from mmserve.runner.graphs import Graphs, padded_size
from mmserve.runner.images import ImageEmbeddings
from mmserve.runner.loading import Model
from mmserve.runner.padded_pass import PaddedPass
from mmserve.runner.prefill import ForwardBatch, PrefillBatch
from mmserve.runner.scheduler_output import Group, SamplingFlags, SchedulerOutput
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.runner.verifier import Accepted, TreeVerifier
from mmserve.sampling.sampler import Sampler
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig, Trees, pick

T = TypeVar("T")
States = tuple[Tensor, Tensor | None]  # after the final norm, and a draft head's features


@dataclass(frozen=True)
class Drafts:
    """A group's trees, ready for the decoder."""

    at: SeqState
    trees: Trees
    needs: SamplingFlags
    shape: DraftTreeConfig = NO_DRAFT
    graph: Hashable = None  # names the graphs that run it
    on_host: AsyncHostCopy | None = None  # the trees' tokens and parents, if a grammar needs them


@dataclass(frozen=True)
class Pass:
    """A group that has been through the decoder, and has yet to sample."""

    drafts: Drafts
    final: Tensor
    for_drafter: tuple[Tensor, Tensor] | None = None  # the rows' inputs and features


class Runner:
    """Only the `record_` methods make graphs. A step that has none is launched from Python."""

    def __init__(
        self,
        model: Model,
        tables: RequestTables,
        patches_per_call: int,
        graphs: Graphs | None = None,
    ) -> None:
        self._model, self.tables, self._graphs = model, tables, graphs
        config, kernels = model.config.decoder, model.kernels
        self._rope = RopeTable(config.rope, tables.max_length, kernels.device)
        self.sampler = Sampler(kernels, tables.num_rows, config.vocab_size)
        self._chooser = TreeVerifier(self.sampler, tables, model.ranks)
        self.drafter: Drafter = NgramDrafter(tables)
        if model.head:
            self.drafter = EagleDrafter(model.head, tables, self.sampler)
        self.cache = kernels.new_cache(
            config.num_layers, tables.num_pages, model.decoder.num_kv_heads, config.head_dim
        )
        self.image_embeddings = ImageEmbeddings(model, patches_per_call)
        # The one input of the streams' graphs. All else that they read is in the tables.
        self._graph_rows = upload([0] * padded_size(tables.dummy_row), tables.device, np.int64)
        self._recorded: set[tuple[int, DraftTreeConfig]] = set()
        self._padded_pass: PaddedPass | None = None
        # On a CPU, reading a tensor is free, and the host's work never overlaps with a kernel's.
        self._is_synchronous = tables.device.type == "cpu" and not graphs

    @torch.inference_mode()
    def forward(self, orders: SchedulerOutput) -> tuple[Pass | None, Pass | None]:
        """Queue the step up to the decoder's last layer. Gives the starters and the streams."""
        if orders.new_requests:
            self.tables.admit(orders.new_requests)
            self.sampler.admit({new.row: new.settings for new in orders.new_requests})
        if orders.new_pages:
            self.tables.add_pages(orders.new_pages)
        if orders.images:
            self.image_embeddings.encode(orders.images)
        for image_slice in orders.image_slices:
            self.image_embeddings.encode_slice(image_slice)
        finished_prefills = streams = None
        if orders.prefills:
            finished_prefills, streams = self._prefill(orders)
        elif orders.streams.rows:
            streams = self._decode(orders.streams, orders.shape)
        for digest in orders.digests_to_drop:
            self.image_embeddings.drop(digest)
        return finished_prefills, streams

    @torch.inference_mode()
    def conclude(self, done: Pass, sequences: Items[Sequence] = ()) -> AsyncHostCopy:
        """Queue the sampling. The result is an `Accepted`, with padding after the last sequence."""
        return AsyncHostCopy(*self._sample(done, sequences))

    @torch.inference_mode()
    def execute(self, orders: SchedulerOutput) -> None:
        """A whole step, for a caller that reads no result."""
        for done in filter(None, self.forward(orders)):
            self._sample(done)

    @torch.inference_mode()
    def record_streams(self, size: int, shape: DraftTreeConfig) -> None:
        """Make the graphs for this many streams, on dummies that change nothing."""
        group = Group([self.tables.dummy_row] * size, sys.maxsize)
        # First without a graph, since kernels cannot compile during a recording.
        self._sample(self._decode(group, shape))
        self._recorded.add((size, shape))
        self._sample(self._decode(group, shape))

    @torch.inference_mode()
    def record_prefills(self, buckets: list[int], tree_levels: int) -> None:
        """Call this last: these graphs run while a step holds the results of a draft's graph."""
        self._padded_pass = PaddedPass(self._model, self.tables, buckets, tree_levels)
        for rows in self._padded_pass:
            for graph in (None, len(rows.inputs)):
                self._verify(rows, "prefill", graph)

    def _stage(self, name: str, graph: Hashable, stage: Callable[[], T]) -> T:
        return self._graphs.run((name, graph), stage) if self._graphs and graph else stage()

    def _keep(self, name: str, rows: Tensor) -> Tensor:
        return self._graphs.keep(name, rows) if self._graphs else rows

    def _keep_states(self, name: str, final: Tensor, features: Tensor | None) -> States:
        if features is not None:
            features = self._keep(f"{name} features", features)
        return self._keep(f"{name} final", final), features

    def _decode(self, group: Group, shape: DraftTreeConfig) -> Pass:
        drafts, nodes = self._draft_streams(group, shape)
        final, features = self._verify(nodes, "streams", drafts.graph)
        return Pass(drafts, final, None if features is None else (nodes.inputs, features))

    def _prefill(self, orders: SchedulerOutput) -> tuple[Pass | None, Pass | None]:
        batch = PrefillBatch(orders.prefills, self.tables)
        rows = batch.rows(self._model, self._rope, self.image_embeddings)
        split = len(rows.inputs)
        if orders.streams.rows:
            drafts, nodes = self._draft_streams(orders.streams, orders.shape)
            rows = rows.followed_by(nodes)
        if self._padded_pass and (padded := self._padded_pass.fill(rows)):
            final, features = self._verify(padded, "prefill", len(padded.inputs))
        else:
            self._plan_attention(rows, replayed=False)
            final, features = self._run_decoder(rows)

        finished_prefills = streams = None
        if features is not None:
            self.drafter.extend(batch.settled(rows.inputs[:split], features[:split]))
        if orders.streams.rows:
            own = slice(split, len(rows.inputs))
            states = final[own], None if features is None else features[own]
            kept, features = self._keep_states("streams", *states)
            streams = Pass(drafts, kept, None if features is None else (nodes.inputs, features))
        if (group := orders.finished_prefills).rows:
            at = self.tables.read(self._upload(group.rows), group.longest, 0)
            lasts = final.index_select(0, self._upload([batch.last_rows[r] for r in group.rows]))
            finished_prefills = Pass(
                Drafts(at, Trees.chains(at.root_ids[:, None]), group.needs), lasts
            )
        return finished_prefills, streams

    def _draft_streams(self, group: Group, shape: DraftTreeConfig) -> tuple[Drafts, ForwardBatch]:
        size = padded_size(len(group.rows))
        graph = (size, shape) if (size, shape) in self._recorded else None
        if graph:
            padding = [self.tables.dummy_row] * (size - len(group.rows))
            values = staged(group.rows + padding, self.tables.device, np.int64)
            rows = self._graph_rows[:size].copy_(values, non_blocking=True)
        else:
            rows = self._upload(group.rows)
        at, trees, nodes = self._stage("draft", graph, partial(self._draft, rows, group, shape))
        drafts = Drafts(at, trees, group.needs, shape, graph)
        if group.needs.grammar and shape.depth:  # queued now, so that it need not wait for the pass
            drafts = replace(drafts, on_host=AsyncHostCopy(trees.token_ids, trees.parents))
        return drafts, nodes

    def _verify(self, rows: ForwardBatch, name: str, graph: Hashable) -> States:
        self._plan_attention(rows, replayed=bool(graph))
        return self._stage(name, graph, lambda: self._keep_states(name, *self._run_decoder(rows)))

    def _sample(self, done: Pass, sequences: Items[Sequence] = ()) -> Accepted:
        # Penalties, logprobs and grammars need no graph: they are launched while the decoder runs.
        graph = done.drafts.graph if done.drafts.needs == SamplingFlags() else None
        return self._stage("conclude", graph, partial(self._conclude, done, sequences))

    def _draft(
        self, rows: Tensor, group: Group, shape: DraftTreeConfig
    ) -> tuple[SeqState, Trees, ForwardBatch]:
        at = self.tables.read(rows, group.longest, shape.slots)
        if shape.depth:
            parts = vars(self.drafter.propose(at, shape)).values()
            trees = Trees(*map(self._model.ranks.broadcast, parts))
            if self._is_synchronous:
                trees = trees.trimmed()
        else:
            trees = Trees.chains(at.root_ids[:, None])
        placement = AttentionMetadata(
            self._rope.of_text((at.positions[:, None] + trees.depths).flatten()),
            at.slots[:, : trees.depths.shape[1]].contiguous().flatten(),
            self.tables.tree_attention(at, trees.depths, trees.paths, shape),
        )
        inputs = self._model.decoder.embed(trees.token_ids.clamp(min=0).flatten())
        return at, trees, ForwardBatch(self._keep("streams inputs", inputs), placement)

    def _plan_attention(self, rows: ForwardBatch, replayed: bool) -> None:
        heads = self._model.decoder.num_heads
        self._model.kernels.plan_attention(rows.placement.attention, self.cache, heads, replayed)

    def _run_decoder(self, rows: ForwardBatch) -> States:
        final, features = self._model.decoder.forward(
            rows.inputs, self.cache, rows.placement, rows.deepstack, self.drafter.aux_hidden_layers
        )
        return final, torch.cat(features, dim=1) if features else None

    def _conclude(self, done: Pass, sequences: Items[Sequence]) -> Accepted:
        logits = self._model.decoder.lm_head.logits(done.final)
        at, trees, needs = done.drafts.at, done.drafts.trees, done.drafts.needs
        walk = self._grammar_walk(done.drafts, sequences) if needs.grammar and sequences else None
        accepted = self._chooser.choose(logits, at, trees, needs, walk)
        count, size = accepted.nodes.shape
        levels = torch.arange(size, device=logits.device)
        slots = at.slots[:, :size].contiguous()
        if done.drafts.shape.topk > 1 and size > 1:  # a chain's nodes are in place already
            nodes = accepted.nodes.where(levels < accepted.counts[:, None], levels)
            self._model.kernels.move_slots(self.cache, at.slots.gather(1, nodes), slots)
        if done.for_drafter:
            inputs, features = (
                pick(rows.view(count, -1, rows.shape[1]), accepted.nodes).flatten(0, 1)
                for rows in done.for_drafter
            )
            firsts = torch.arange(0, count * size, size, device=logits.device)
            settled = AcceptedTokens(
                req_indexes=at.rows,
                firsts=firsts,
                lasts=firsts + accepted.counts - 1,
                token_ids=trees.token_ids.gather(1, accepted.nodes).flatten(),
                slots=slots.flatten(),
                indexes=(at.roots[:, None] + levels).flatten(),
                positions_before=(at.positions[:, None] + levels - 1).flatten().expand(3, -1),
                inputs=inputs,
                features=features,
            )
            self.drafter.extend(settled)
        return accepted

    def _grammar_walk(self, drafts: Drafts, sequences: Items[Sequence]) -> GrammarWalk:
        token_ids = parents = [[0]] * len(sequences)  # bare roots
        if drafts.on_host:
            token_ids, parents = (array.tolist() for array in drafts.on_host.wait())
        return GrammarWalk(sequences, token_ids, parents, whole_trees=not self._is_synchronous)

    def _upload(self, values: list[int]) -> Tensor:
        return upload(values, self.tables.device, np.int64)
