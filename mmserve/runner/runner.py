"""One step on the device: draft, run the decoder, then sample, match and settle.

Nothing here waits for the device, grammars aside, so the host can be a step ahead.
"""

from collections.abc import Callable, Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mmserve.kernels.interface import Placement
from mmserve.kernels.transfer import Download, staged, upload
from mmserve.model.rope import RopeTable
from mmserve.runner.choosing import Accepted, Chooser
from mmserve.runner.drafter import Drafter, NgramDrafter, Settled
from mmserve.runner.eagle_drafter import EagleDrafter
from mmserve.runner.graphs import Graphs, padded, padded_size
from mmserve.runner.loading import Model
from mmserve.runner.orders import Group, Needs, Orders
from mmserve.runner.prefill import ImageEmbeddings, PrefillBatch, Rows
from mmserve.runner.tables import Cursors, Tables
from mmserve.sampling.sampler import Sampler
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.tree import NO_DRAFT, Shape, Trees, pick

T = TypeVar("T")


@dataclass(frozen=True)
class Pass:
    """A group that has been through the decoder, and has yet to sample."""

    at: Cursors
    trees: Trees
    needs: Needs
    final: Tensor
    shape: Shape = NO_DRAFT
    for_drafter: tuple[Tensor, Tensor] | None = None  # the rows' inputs and features
    graph: Hashable = None  # names the graphs that ran it


class Runner:
    def __init__(self, model: Model, tables: Tables, graphs: Graphs | None = None) -> None:
        self._model, self.tables, self._graphs = model, tables, graphs
        config, kernels = model.config.decoder, model.kernels
        self._rope = RopeTable(config.rope, tables.max_length, kernels.device)
        self._sampler = Sampler(kernels, tables.num_rows, config.vocab_size)
        self._chooser = Chooser(self._sampler, tables, model.ranks)
        self.drafter: Drafter = NgramDrafter(tables)
        if model.head:
            self.drafter = EagleDrafter(model.head, tables, self._sampler)
        self.cache = kernels.new_cache(
            config.num_layers, tables.num_pages, model.decoder.num_kv_heads, config.head_dim
        )
        self.image_embeddings = ImageEmbeddings(model)
        # The one input of every graph. All else that they read is in the tables.
        self._graph_rows = upload([0] * padded_size(tables.dummy_row), tables.device, np.int64)
        self._recorded: set[Hashable] = set()

    @torch.inference_mode()
    def forward(self, orders: Orders) -> tuple[Pass | None, Pass | None]:
        """Queue the step up to the decoder's last layer. Gives the starters and the streams."""
        if orders.admissions:
            self.tables.admit(orders.admissions)
            self._sampler.admit({new.row: new.settings for new in orders.admissions})
        if orders.new_pages:
            self.tables.add_pages(orders.new_pages)
        if orders.images:
            self.image_embeddings.encode(orders.images)
        starters = streams = None
        if orders.prefills:
            starters, streams = self._prefill(orders)
        elif orders.streams.rows and self._graphs:
            group = self.record(orders.streams, orders.shape)
            streams = self._decode(self._fill_graph_rows(group.rows), group, orders.shape, True)
        elif orders.streams.rows:
            streams = self._decode(self._upload(orders.streams.rows), orders.streams, orders.shape)
        for digest in orders.digests_to_drop:
            del self.image_embeddings[digest]
        return starters, streams

    @torch.inference_mode()
    def conclude(self, done: Pass, sequences: Items[Sequence] = ()) -> Download:
        """Queue the sampling. The result is an `Accepted`, with padding after the last sequence."""
        key = None if done.needs.grammar or not done.graph else (done.graph, done.needs)
        return Download(*self._stage("conclude", key, lambda: self._conclude(done, sequences)))

    def execute(self, orders: Orders) -> None:
        """A whole step, for a caller that reads no result."""
        for done in filter(None, self.forward(orders)):
            self.conclude(done)

    @torch.inference_mode()
    def record(self, group: Group, shape: Shape) -> Group:
        """Pad the group, and make its graphs if they are new, on dummies that change nothing."""
        group = padded(group, self.tables.dummy_row, self.tables.max_length)
        if (key := (len(group.rows), shape, group.needs)) not in self._recorded:
            self._recorded.add(key)
            rows = self._fill_graph_rows([self.tables.dummy_row] * len(group.rows))
            for replayed in (False, True):  # kernels cannot compile during a recording
                self.conclude(self._decode(rows, group, shape, replayed))
        return group

    def _stage(self, name: str, graph: Hashable, stage: Callable[[], T]) -> T:
        return self._graphs.run((name, graph), stage) if self._graphs and graph else stage()

    def _decode(self, rows: Tensor, group: Group, shape: Shape, replayed: bool = False) -> Pass:
        graph = (len(rows), shape) if replayed else None
        at, trees, nodes = self._stage("draft", graph, lambda: self._draft(rows, group, shape))
        self._plan_attention(nodes, replayed)
        final, features = self._stage("verify", graph, lambda: self._run_decoder(nodes))
        for_drafter = None if features is None else (nodes.inputs, features)
        return Pass(at, trees, group.needs, final, shape, for_drafter, graph)

    def _prefill(self, orders: Orders) -> tuple[Pass | None, Pass | None]:
        batch = PrefillBatch(orders.prefills, self.tables)
        rows = batch.rows(self._model, self._rope, self.image_embeddings)
        split, group, shape = len(rows.inputs), orders.streams, orders.shape
        if group.rows:
            at, trees, nodes = self._draft(self._upload(group.rows), group, shape)
            rows = rows.followed_by(nodes)
        self._plan_attention(rows, replayed=False)
        final, features = self._run_decoder(rows)

        starters = streams = for_drafter = None
        if features is not None:
            self.drafter.absorb(batch.settled(rows.inputs[:split], features[:split]))
            for_drafter = rows.inputs[split:], features[split:]
        if group.rows:
            streams = Pass(at, trees, group.needs, final[split:].clone(), shape, for_drafter)
        if (group := orders.starters).rows:
            at = self.tables.read(self._upload(group.rows), group.longest, 0)
            lasts = final.index_select(0, self._upload([batch.last_rows[r] for r in group.rows]))
            starters = Pass(at, Trees.chains(at.root_ids[:, None]), group.needs, lasts)
        return starters, streams

    def _draft(self, rows: Tensor, group: Group, shape: Shape) -> tuple[Cursors, Trees, Rows]:
        at = self.tables.read(rows, group.longest, shape.slots)
        if shape.depth:
            parts = vars(self.drafter.propose(at, shape)).values()
            trees = Trees(*map(self._model.ranks.broadcast, parts))
            if rows.is_cpu and not self._graphs:  # there reading is free, and each row costs
                trees = trees.trimmed()
        else:
            trees = Trees.chains(at.root_ids[:, None])
        placement = Placement(
            self._rope.of_text((at.positions[:, None] + trees.depths).flatten()),
            at.slots[:, : trees.depths.shape[1]].contiguous().flatten(),
            self.tables.tree_attention(at, trees.depths, trees.paths, shape),
        )
        inputs = self._model.decoder.embed(trees.token_ids.clamp(min=0).flatten())
        return at, trees, Rows(inputs, placement)

    def _plan_attention(self, rows: Rows, replayed: bool) -> None:
        heads = self._model.decoder.num_heads
        self._model.kernels.plan_attention(rows.placement.attention, self.cache, heads, replayed)

    def _run_decoder(self, rows: Rows) -> tuple[Tensor, Tensor | None]:
        final, features = self._model.decoder.forward(
            rows.inputs, self.cache, rows.placement, rows.deepstack, self.drafter.taps
        )
        return final, torch.cat(features, dim=1) if features else None

    def _conclude(self, done: Pass, sequences: Items[Sequence]) -> Accepted:
        logits = self._model.decoder.lm_head.logits(done.final)
        accepted = self._chooser.choose(logits, done.at, done.trees, done.needs, sequences)
        at, (count, size) = done.at, accepted.nodes.shape
        levels = torch.arange(size, device=logits.device)
        slots = at.slots[:, :size].contiguous()
        if done.shape.topk > 1 and size > 1:  # a chain's nodes lie in their own slots already
            nodes = accepted.nodes.where(levels < accepted.counts[:, None], levels)
            self._model.kernels.move_slots(self.cache, at.slots.gather(1, nodes), slots)
        if done.for_drafter:
            inputs, features = (
                pick(rows.view(count, -1, rows.shape[1]), accepted.nodes).flatten(0, 1)
                for rows in done.for_drafter
            )
            firsts = torch.arange(0, count * size, size, device=logits.device)
            settled = Settled(
                table_rows=at.rows,
                firsts=firsts,
                lasts=firsts + accepted.counts - 1,
                token_ids=done.trees.token_ids.gather(1, accepted.nodes).flatten(),
                slots=slots.flatten(),
                indexes=(at.roots[:, None] + levels).flatten(),
                positions_before=(at.positions[:, None] + levels - 1).flatten().expand(3, -1),
                inputs=inputs,
                features=features,
            )
            self.drafter.absorb(settled)
        return accepted

    def _upload(self, values: list[int]) -> Tensor:
        return upload(values, self.tables.device, np.int64)

    def _fill_graph_rows(self, rows: list[int]) -> Tensor:
        values = staged(rows, self.tables.device, np.int64)
        return self._graph_rows[: len(rows)].copy_(values, non_blocking=True)
