"""A hybrid model's recurrent states on the device, and the slots that each row reads and writes.

A state cannot be wound back. So a step with drafts leaves it alone and keeps the layers' inputs,
and the accepted path is replayed from those after sampling.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.kernels.interface import READ, SNAPSHOT, STATE_COLUMNS, WRITE
from mmserve.kernels.transfer import upload
from mmserve.runner.loading import Model
from mmserve.runner.scheduler_output import Prefill, SchedulerOutput
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.runner.verifier import SamplerOutput


class StateSizes(NamedTuple):
    num_slots: int
    draft_rows: int  # the most nodes that one step's draft trees have


class RecurrentStates:
    def __init__(self, model: Model, tables: RequestTables, sizes: StateSizes) -> None:
        self._decoder, self._device = model.decoder, tables.device
        assert model.decoder.delta_net
        num_layers = len(model.config.decoder.recurrent_layers)
        self.cache = model.kernels.new_states(model.decoder.delta_net, num_layers, *sizes)
        # For each req_index: its slot, and the token index and slot of its answer's next snapshot.
        # The dummy sequence's stay -1, so it starts from zeros and writes nothing.
        self._table = torch.full((tables.num_reqs, 3), -1, device=self._device)

    def update(self, step: SchedulerOutput) -> None:
        """Call this before the decoder runs, which may overwrite a snapshot that is read here."""
        for new in step.new_requests:
            if new.snapshot_slot not in (-1, new.state_slot):
                for states in self.cache.recurrent, self.cache.conv:
                    states[new.state_slot].copy_(states[new.snapshot_slot])
        if step.new_requests:
            rows = [(new.req_index, new.state_slot, -1, -1) for new in step.new_requests]
            entries = upload(rows, self._device, np.int64)
            self._table[entries[:, 0]] = entries[:, 1:]
        if step.decode_snapshots:
            entries = upload(step.decode_snapshots, self._device, np.int64)
            self._table[entries[:, 0], 1:] = entries[:, 1:]

    def decode_slots(self, seqs: SeqState, num_nodes: int) -> Tensor:
        """The `state_slots` of a pass over the trees. A bare root needs no replay."""
        slots, snapshots = self._slots_along_path(seqs, 1)
        nothing = torch.full_like(slots, -1)
        if num_nodes == 1:
            return _columns(slots, slots, snapshots, nothing).flatten(0, 1)
        rows = torch.arange(len(slots) * num_nodes, device=self._device).view(-1, num_nodes)
        return _columns(slots, nothing, nothing, rows).flatten(0, 1)

    def commit(self, seqs: SeqState, num_nodes: int, output: SamplerOutput) -> None:
        """Advance each state over its tree's root and accepted drafts."""
        if num_nodes == 1:
            return
        num_seqs, path_len = output.nodes.shape
        slots, snapshots = self._slots_along_path(seqs, path_len)
        depths = torch.arange(path_len, device=self._device)
        leaves = output.num_new_tokens[:, None] - 1
        rows = output.nodes + torch.arange(num_seqs, device=self._device)[:, None] * num_nodes
        state_slots = _columns(slots, slots.where(depths == leaves, -1), snapshots, rows)
        state_slots.masked_fill_((depths > leaves)[:, :, None], -1)
        self._decoder.replay_drafts(self.cache, state_slots)

    def _slots_along_path(self, seqs: SeqState, path_len: int) -> tuple[Tensor, Tensor]:
        """Each sequence's own slot, and the slot of any snapshot at each depth."""
        slots, due, snapshots = self._table.index_select(0, seqs.req_indexes).split(1, dim=1)
        token_indexes = seqs.root_indexes[:, None] + torch.arange(path_len, device=self._device)
        return slots, snapshots.where(token_indexes == due, -1)


def prefill_slots(prefill: Prefill) -> NDArray[np.int32]:
    """The `state_slots` of a prefill chunk."""
    slots = np.full((len(prefill.slots), STATE_COLUMNS), -1, np.int32)
    slots[0, READ] = prefill.state_slot if prefill.start else -1
    slots[-1, WRITE] = prefill.state_slot
    for token_index, slot in prefill.snapshots:
        slots[token_index - prefill.start, SNAPSHOT] = slot
    return slots


def _columns(read: Tensor, write: Tensor, snapshot: Tensor, draft: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(read, write, snapshot, draft), dim=-1).int()
