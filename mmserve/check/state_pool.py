"""Inputs for the recurrent kernels: NaN-filled states, and batches that read and write them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.check.pool import LAYERS, Query, ancestry, attention_batch, int32, normal
from mmserve.config import DeltaNetConfig
from mmserve.kernels.interface import (
    DRAFT,
    READ,
    SNAPSHOT,
    STATE_COLUMNS,
    WRITE,
    AttentionBatch,
    DeltaNetWeights,
    Kernels,
)

_EPS = 1e-3  # large enough to matter


def random_delta_net(kernels: Kernels, config: DeltaNetConfig) -> DeltaNetWeights:
    """The heads remember for 3 to 100 tokens, so that a wrong state shows in later outputs."""
    heads = config.num_value_heads
    return DeltaNetWeights(
        conv=normal(kernels, config.conv_size, config.conv_width, dtype=torch.float32) / 2,
        a_log=torch.linspace(-4.5, -1, heads, device=kernels.device),
        dt_bias=normal(kernels, heads, dtype=torch.float32) / 2,
        norm=torch.rand(config.value_dim, device=kernels.device) + 0.5,
        eps=_EPS,
    )


@dataclass
class Chunk:
    """The rows of one sequence in a step. -1 is no slot."""

    x: Tensor
    start: int = 0  # the first row's position
    read: int = -1
    write: int = -1  # at the last row
    snapshots: dict[int, int] = field(default_factory=dict)  # from row to slot
    first_draft: int = -1  # The rows' inputs are kept from this row of the drafts on.
    parents: Sequence[int | None] = ()  # if the rows form a tree

    def query(self, sequence: int) -> Query:
        if not self.parents:
            return Query(sequence, self.x, [self.start + row + 1 for row in range(len(self.x))])
        paths = [[self.start + a for a in ancestry(self.parents, n)] for n in range(len(self.x))]
        return Query(
            sequence, self.x, [self.start + len(path) for path in paths], self.start, paths
        )

    def state_slots(self) -> Tensor:
        slots = torch.full((len(self.x), STATE_COLUMNS), -1)
        slots[:1, READ], slots[-1:, WRITE] = self.read, self.write
        for row, slot in self.snapshots.items():
            slots[row, SNAPSHOT] = slot
        if self.first_draft >= 0:
            slots[:, DRAFT] = self.first_draft + torch.arange(len(self.x))
        return slots


@dataclass
class AcceptedPath:
    """What one sequence replays."""

    drafts: Sequence[int]
    read: int
    write: int
    snapshots: dict[int, int] = field(default_factory=dict)  # from depth to slot


class StatePool:
    """One layer's weights, and the states of several, so that the layer's index matters."""

    def __init__(
        self,
        kernels: Kernels,
        config: DeltaNetConfig,
        slots: int = 8,
        draft_rows: int = 32,
        weights: DeltaNetWeights | None = None,
        layers: int = LAYERS,
    ) -> None:
        self.kernels, self.config, self.layer = kernels, config, layers - 1
        self.weights = weights or random_delta_net(kernels, config)
        self.states = kernels.new_states(config, layers, slots, draft_rows)
        for tensor in (self.states.recurrent, self.states.conv, self.states.drafts):
            tensor.fill_(torch.nan)

    def inputs(self, rows: int) -> Tensor:
        return normal(self.kernels, rows, self.config.input_width)

    def state(self, slot: int) -> Tensor:
        """A copy of all that the slot holds for the layer."""
        parts = (self.states.recurrent, self.states.conv)
        return torch.cat([part[slot, self.layer].flatten() for part in parts])

    def batch(
        self, chunks: Sequence[Chunk], padding: int = 0
    ) -> tuple[Tensor, AttentionBatch, Tensor]:
        """The x, batch and state slots of one step, with rows of NaN as padding."""
        queries = [chunk.query(sequence) for sequence, chunk in enumerate(chunks)]
        batch = attention_batch(self.kernels, queries, torch.zeros(len(chunks), 1))
        lengths = F.pad(batch.lengths, (0, padding), value=1)
        paths = torch.cat([batch.paths, batch.paths.new_zeros(padding, batch.paths.shape[1])])
        x = F.pad(torch.cat([chunk.x for chunk in chunks]), (0, 0, 0, padding), value=torch.nan)
        slots = F.pad(torch.cat([c.state_slots() for c in chunks]), (0, 0, 0, padding), value=-1)
        return x, replace(batch, lengths=lengths, paths=paths), int32(self.kernels, slots)

    def run(self, *chunks: Chunk, padding: int = 0) -> tuple[Tensor, ...]:
        """Run one batch, and return the result for each chunk."""
        x, batch, slots = self.batch(chunks, padding)
        out = self.kernels.delta_net(x, self.weights, self.states, self.layer, batch, slots)
        return torch.split(out[: len(x) - padding], [len(chunk.x) for chunk in chunks])

    def replay(self, *paths: AcceptedPath) -> None:
        depth = max(len(path.drafts) for path in paths) + 1
        slots = torch.full((len(paths), depth, STATE_COLUMNS), -1)
        for own, path in zip(slots, paths, strict=True):
            steps = own[: len(path.drafts)]
            steps[:, DRAFT] = torch.tensor(path.drafts)
            steps[:1, READ], steps[-1:, WRITE] = path.read, path.write
            for step, slot in path.snapshots.items():
                steps[step, SNAPSHOT] = slot
        self.kernels.replay_delta_net(
            self.weights, self.states, self.layer, int32(self.kernels, slots)
        )
