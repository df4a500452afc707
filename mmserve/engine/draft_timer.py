"""Times the decode steps, so that the draft policy can learn what each tree size costs."""

import time
from typing import NamedTuple

from mmserve.runner.runner_output import RunnerOutput
from mmserve.scheduler.batch import ScheduledBatch
from mmserve.spec.draft_policy import DraftPolicy
from mmserve.spec.tree import DraftTreeConfig


class DraftSelection(NamedTuple):
    tree_config: DraftTreeConfig
    batch_size: int  # the decoding sequences that it was selected for
    start_time: float


class DraftTimer:
    def __init__(self, policy: DraftPolicy) -> None:
        self._policy = policy
        self._last_output_time = 0.0

    def start_step(self, batch_size: int) -> DraftSelection:
        start_time = time.perf_counter()
        return DraftSelection(self._policy.select(batch_size), batch_size, start_time)

    def end_step(
        self, selection: DraftSelection, batch: ScheduledBatch, output: RunnerOutput, all_live: bool
    ) -> None:
        """Call this as each output is read. `all_live` is false if any sequence had already ended.

        The policy is told only of steps whose time shows the cost of their tree size.
        """
        # With overlap, a step is launched early, and the device starts it when the last one ends.
        start_time = max(selection.start_time, self._last_output_time)
        self._last_output_time = time.perf_counter()
        tree_config, num_seqs = selection.tree_config, len(batch.decode_seqs)
        only_decoded = not batch.chunks and not batch.encoder.work_done
        is_full = all_live and num_seqs >= selection.batch_size
        # If the drafter found nothing, the step was cheaper than this tree size usually is.
        is_typical = not tree_config.depth or any(output.num_drafts)
        if only_decoded and is_full and is_typical:
            seconds = self._last_output_time - start_time
            self._policy.observe(tree_config, seconds, output.accepted_paths(num_seqs))
