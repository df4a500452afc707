"""The engine's step: schedule a batch, execute it, and process its outputs."""

import logging
import time
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakSet

import torch

from mmserve.adapter import Adapter
from mmserve.config import PAGE_SIZE, ConfigError, EngineOptions
from mmserve.engine.budgets import budget_for
from mmserve.engine.draft_timer import DraftSelection, DraftTimer
from mmserve.engine.grammar_queue import GrammarQueue
from mmserve.engine.heap import trim_heap
from mmserve.engine.largest_step import effective_tree_config
from mmserve.engine.messages import adapter_unloaded, unstarted_end
from mmserve.engine.runner_inputs import make_scheduler_output
from mmserve.engine.sizing import start_runner
from mmserve.finish import StopCriteria
from mmserve.grammar.compiler import grammar_vocabulary
from mmserve.grammar.loader import MatcherLoader
from mmserve.kernels.transfer import AsyncHostCopy, AsyncTimer
from mmserve.request import NAN_LOGITS, OUT_OF_MEMORY, PAUSED, Delta, EngineStats, Request, Usage
from mmserve.runner.loading import Model
from mmserve.runner.runner import DrafterFactory, ForwardOutput
from mmserve.runner.runner_output import RunnerOutput
from mmserve.runner.scheduler_output import SchedulerOutput
from mmserve.runner.verifier import NO_TOKEN
from mmserve.scheduler.batch import PrefillChunk, ScheduledBatch, SchedulerLimits, SpecBudget
from mmserve.scheduler.encoder_cache import EncoderBatch
from mmserve.scheduler.scheduler import Scheduler
from mmserve.scheduler.sequence import Sequence, SequenceGroup, SharedParams
from mmserve.scheduler.states import StateLimits
from mmserve.spec.draft_policy import DraftPolicy

logger = logging.getLogger("mmserve")

_IMAGES_PER_TRIM = 64  # Not fewer, since the pages that a trim frees must be faulted in again.


@dataclass
class _Step:
    batch: ScheduledBatch
    scheduler_output: SchedulerOutput
    draft: DraftSelection
    sampling: list[Sequence] = field(default_factory=list)  # whose sampling was launched last


class _InFlight(NamedTuple):
    """Sequences whose sampling has been launched, and whose tokens have not been read yet."""

    step: _Step
    sequences: list[Sequence]
    max_new_tokens: int
    host_copy: AsyncHostCopy


class Engine:
    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        token_bytes: list[bytes],
        special_tokens: Mapping[int, bytes] | None = None,
        *,
        broadcast: Callable[[SchedulerOutput], None] | None = None,
        overlap: bool | None = None,
        draft_policy: DraftPolicy | None = None,
        make_drafter: DrafterFactory | None = None,
        on_encode: Callable[[EngineStats], None] | None = None,
        on_finish: Callable[[Sequence], None] | None = None,
    ) -> None:
        """`broadcast` sends each step to the other ranks, if there are any.

        `overlap`, `draft_policy` and `make_drafter` replace what the device, options and model
        would give. Memory is sized for the options, so such a policy must keep to their trees.
        `on_encode` is called before a step that admits a request and encodes an image, which may
        take long. `on_finish` is called while the finished sequence still has its pages.
        """
        self._model, self._token_bytes = model, token_bytes
        self._eos_token_ids, self._special_tokens = model.config.eos_token_ids, special_tokens or {}
        self._broadcast, self._on_encode, self._on_finish = broadcast, on_encode, on_finish
        budget = budget_for(model, options)
        self.overlap = budget.overlap if overlap is None else overlap
        self.runner, self.info, self.memory_plan = start_runner(
            model, options, budget, make_drafter
        )
        # A GPU's pool is allocated at the start, so a smaller cache would save nothing there.
        max_cached = options.max_cached_tokens if self.info.device == "cpu" else None
        self.scheduler = Scheduler(
            SchedulerLimits(
                num_pages=self.runner.tables.dummy_page,
                max_num_seqs=options.max_num_seqs,
                max_num_batched_tokens=budget.tokens,
                encoder=budget.encoder_limits(model),
                prefix_caching=options.enable_prefix_caching,
                max_decode_tokens=budget.max_decode_tokens(options),
                states=self._state_limits(),
                max_adapters=options.max_loras,
                max_cached_pages=max_cached and max_cached // PAGE_SIZE,
            )
        )
        self._images_since_trim = 0
        self._draft_timer = DraftTimer(draft_policy or budget.draft_policy(options))
        self._groups: dict[str, SequenceGroup] = {}  # the unfinished requests, by id
        self._is_paused = False
        self._held: dict[str, SequenceGroup] = {}  # those of `_groups` that wait for `resume`
        # The prompts of one `add` share their params, and a pause treats them as one answer.
        self._started: WeakSet[SharedParams] = WeakSet()
        self._adapters: dict[str, Adapter] = {}  # by name
        self._grammar_queue = GrammarQueue(
            MatcherLoader(grammar_vocabulary(token_bytes, self._eos_token_ids))
        )
        self._in_flight: list[_InFlight] = []
        self._scores_in_flight: tuple[list[PrefillChunk], AsyncHostCopy] | None = None
        self._num_unfinished_seqs = 0  # including the choices that are not yet created
        self._counters = EngineStats()

    @property
    def is_idle(self) -> bool:
        """True if there is nothing to run. A paused engine may still hold requests."""
        return len(self._groups) == len(self._held)

    @property
    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return replace(
            self._counters,
            num_running=len(scheduler.running),
            num_waiting=self._num_unfinished_seqs - len(scheduler.running),
            kv_cache_usage=1 - scheduler.pool.num_free / scheduler.pool.num_pages,
            num_preemptions=scheduler.num_preemptions,
        )

    def load_adapter(self, name: str, adapter: Adapter) -> None:
        """Requests that are already here keep the adapter that the name had when they came."""
        if self._model.adapters is None:
            raise ConfigError("adapters need enable_lora")
        self._model.adapters.check(adapter)
        self._adapters[name] = adapter

    def unload_adapter(self, name: str) -> None:
        self._adapters.pop(name, None)

    def add(self, *requests: Request) -> list[Delta]:
        """Several requests must have the same adapter, grammar and params, apart from their seeds.

        Returns nothing, unless their adapter is gone. Then the deltas end them.
        """
        params, name = requests[0].params, requests[0].adapter
        adapter = self._adapters.get(name)
        if name and not adapter:
            return [unstarted_end(request, 0, adapter_unloaded(name)) for request in requests]
        stops = StopCriteria(params, self._eos_token_ids, self._token_bytes, self._special_tokens)
        shared = SharedParams(params, stops)
        groups = [SequenceGroup(request, shared, adapter) for request in requests]
        self._num_unfinished_seqs += len(requests) * params.n
        self._enqueue(groups)
        return []

    def pause(self, abort: bool = False) -> list[Delta]:
        """Hold the requests that have not started. The others run until `is_idle`, or abort."""
        if not self._is_paused:
            self._is_paused = True
            for group in [g for g in self._groups.values() if g.shared not in self._started]:
                for sequence in group.unfinished:
                    self.scheduler.remove(sequence)
                self._enqueue([_unqueued_copy(group)])
        started = [key for key in self._groups if key not in self._held] if abort else []
        return [delta for request_id in started for delta in self.abort(request_id, PAUSED)]

    def resume(self) -> None:
        held, self._held, self._is_paused = self._held, {}, False
        for group in held.values():
            self._enqueue([group])

    def abort(self, request_id: str, problem: str = "") -> list[Delta]:
        if not (group := self._groups.get(request_id)):
            return []
        self._held.pop(request_id, None)
        deltas = []
        for sequence in list(group.unfinished):
            sequence.finisher.abort(problem)
            deltas.append(self._take_delta(sequence))
        if count := group.num_uncreated:  # One delta ends all the choices that never started.
            self._num_unfinished_seqs -= count
            del self._groups[request_id]
            deltas.append(unstarted_end(group.request, group.num_created, problem))
        if digests := self.scheduler.abandon_images():
            self._forward(SchedulerOutput(digests_to_drop=digests))
            trim_heap()
        return deltas

    def flush_cache(self) -> None:
        self.scheduler.reset_prefix_cache()
        self._forward(SchedulerOutput(digests_to_drop=self.scheduler.encoder_cache.clear()))

    def step(self) -> list[Delta]:
        """Run one step, and return the new output. With overlap, that is the last step's output."""
        deltas = self._add_requests_with_grammars() if self._grammar_queue else []
        if not self.scheduler.has_requests:
            return deltas
        step = self._schedule()
        try:
            if self.overlap:
                # A GPU runs kernels asynchronously, so the host processes the last step's outputs
                # while this step's forward pass runs. Sampling is launched after that, because a
                # grammar's masks depend on those outputs. The price is that the scheduler works
                # with lengths that are one step old, and a sequence may run one step past its end.
                forward_output = self._forward(step.scheduler_output)
                deltas += self._process_outputs()
                self._sample(step, forward_output)
            else:
                # On a CPU, the host runs the kernels itself, so there is nothing to overlap with.
                forward_output = self._forward(step.scheduler_output)
                self._sample(step, forward_output)
                deltas += self._process_outputs()
        except torch.OutOfMemoryError as error:
            if self._broadcast:  # The other ranks are in mid-step, and cannot be called back.
                raise
            logger.error("A step ran out of memory: %s", error)
            return deltas + self._recover_from_oom(step)
        self._release_activations(step.batch.encoder)
        return deltas

    def _release_activations(self, encoded: EncoderBatch) -> None:
        """Cached embeddings fragment the heap, and a busy engine never idles to trim it."""
        if self.info.device == "cpu":
            self._images_since_trim += len(encoded.images)
        is_large = any(image_slice.progress == 1 for image_slice in encoded.slices)
        if is_large or self._images_since_trim >= _IMAGES_PER_TRIM:
            self._images_since_trim = 0
            trim_heap()

    def _enqueue(self, groups: list[SequenceGroup]) -> None:
        by_id = {group.request.id: group for group in groups}
        self._groups |= by_id
        if self._is_paused:
            self._held |= by_id
        elif grammar := groups[0].request.grammar:
            self._grammar_queue.add(grammar, groups)
        else:
            for group in groups:
                self.scheduler.add(group)

    def _state_limits(self) -> StateLimits | None:
        if not (states := self.runner.caches.states):
            return None
        needs_hidden_states = bool(self.runner.drafter.aux_hidden_layers)
        return StateLimits(len(states.recurrent), self._eos_token_ids, needs_hidden_states)

    def _add_requests_with_grammars(self) -> list[Delta]:
        """Pass on the requests whose grammar has loaded, and abort those whose grammar failed."""
        if not self.scheduler.has_requests:
            self._grammar_queue.wait()
        ready, failed = self._grammar_queue.pop_finished(self._is_aborted)
        for group in ready:
            self.scheduler.add(group)
        return [delta for group in failed for delta in self.abort(group.request.id)]

    def _is_aborted(self, group: SequenceGroup) -> bool:
        return self._groups.get(group.request.id) is not group

    def _schedule(self) -> _Step:
        draft = self._draft_timer.start_step(self.scheduler.num_decoding)
        tree_config = effective_tree_config(self._model, draft.tree_config)
        batch = self.scheduler.schedule(
            SpecBudget(
                num_tokens=tree_config.num_tokens,
                num_lookahead_slots=tree_config.num_lookahead_slots,
                max_new_tokens=tree_config.depth + 1,
                needs_hidden_states=bool(self.runner.drafter.aux_hidden_layers),
            )
        )
        for sequence in batch.new_seqs:
            self._started.add(sequence.group.shared)
            sequence.timeline.first_step = sequence.timeline.first_step or time.perf_counter()
        encodes = batch.encoder.work_done > 0
        self._counters.num_steps += bool(batch.chunks or batch.decode_seqs or encodes)
        if batch.new_seqs and encodes and self._on_encode:
            self._on_encode(self.stats)
        return _Step(batch, make_scheduler_output(batch, tree_config), draft)

    def _forward(self, scheduler_output: SchedulerOutput) -> ForwardOutput:
        if self._broadcast:
            self._broadcast(scheduler_output)
        return self.runner.forward(scheduler_output)

    def _sample(self, step: _Step, forward_output: ForwardOutput) -> None:
        """Launch the sampling of the finished prefills, and then of the decodes."""
        if forward_output.encoder_timer:
            _share_encoder_time(step.batch, forward_output.encoder_timer)
        if forward_output.scores:
            self._scores_in_flight = step.batch.chunks, AsyncHostCopy(*forward_output.scores)
        for pending, sequences, max_new_tokens in (
            (forward_output.finished_prefills, step.batch.finished_prefills, 1),
            (forward_output.decodes, step.batch.decode_seqs, step.draft.tree_config.depth + 1),
        ):
            if pending:
                step.sampling = sequences
                host_copy = self.runner.sample(pending, (s.grammar for s in sequences))
                self._in_flight.append(_InFlight(step, sequences, max_new_tokens, host_copy))

    def _process_outputs(self) -> list[Delta]:
        """Wait for the tokens that are in flight, and append them to their sequences."""
        if self._scores_in_flight:  # A prompt's last scores come no later than its first token.
            _receive_scores(*self._scores_in_flight)
            self._scores_in_flight = None
        in_flight, self._in_flight, deltas = self._in_flight, [], []
        for step, sequences, max_new_tokens, host_copy in in_flight:
            output = RunnerOutput(host_copy)
            # A sequence that has ended since the launch ran one step too many, which is discarded.
            live = [item for item in enumerate(sequences) if not item[1].finisher.reason]
            self._draft_timer.end_step(step.draft, step.batch, output, len(live) == len(sequences))
            for index, sequence in live:
                self._append_tokens(sequence, output, index)
                self.scheduler.commit(sequence, max_new_tokens)
                deltas.append(self._take_delta(sequence))
        if count := len({delta.request_id for delta in deltas if delta.problem == NAN_LOGITS}):
            logger.error("The logits of %d requests are NaN or infinite", count)
        return deltas

    def _append_tokens(self, sequence: Sequence, output: RunnerOutput, index: int) -> None:
        counters, finisher = self._counters, sequence.finisher
        if not sequence.num_steps:
            self._end_prefill(sequence)
            if finisher.reason:
                return
        num_appended = 0
        for token in output.tokens(index, sequence.request.params):
            if token.id == NO_TOKEN:
                finisher.abort(NAN_LOGITS)
                return
            sequence.append(token)
            num_appended += 1
            if finisher.reason:
                break
        sequence.num_steps += 1
        if sequence.grammar:
            sequence.note_mask_time(sequence.grammar.take_seconds())
        counters.generation_tokens += num_appended
        if num_drafts := output.num_drafts[index]:
            sequence.num_drafted_tokens += num_drafts
            counters.drafts += 1
            counters.draft_tokens += num_drafts
            counters.accepted_draft_tokens += num_appended - 1

    def _end_prefill(self, sequence: Sequence) -> None:
        if not sequence.index:  # A prompt counts once, whatever `n` is.
            self._counters.prompt_tokens += len(sequence.request.prompt.token_ids)
            self._counters.cached_tokens += sequence.num_cached_tokens or 0
        if sequence.group.scores and sequence.group.scores.is_broken:
            sequence.finisher.abort(NAN_LOGITS)
        elif not sequence.request.max_tokens:  # It sampled like any other, and drops that token.
            sequence.finisher.end_unanswered()
        else:
            sequence.timeline.first_token = time.perf_counter()

    def _take_delta(self, sequence: Sequence) -> Delta:
        """The sequence's output since the last call. If it has finished, it is also freed."""
        group, finisher = sequence.group, sequence.finisher
        text, tokens = finisher.take()
        delta = Delta(sequence.request.id, sequence.index, text, tokens)
        if group.scores and finisher.reason != "abort":
            delta.prompt_logprobs, group.scores = group.scores.arrays(), None
        if not finisher.reason:
            return delta
        self._free(sequence)
        accepted = finisher.num_tokens - sequence.num_steps
        delta.usage = Usage(
            completion_tokens=finisher.num_tokens,
            cached_tokens=sequence.num_cached_tokens or 0,
            steps=sequence.num_steps,
            accepted_draft_tokens=accepted,
            rejected_draft_tokens=sequence.num_drafted_tokens - accepted,
            **sequence.timeline.seconds(),
        )
        delta.finish_reason, delta.stop_reason = finisher.reason, finisher.stop_reason
        delta.problem = finisher.problem
        return delta

    def _free(self, sequence: Sequence) -> None:
        if self._on_finish:
            self._on_finish(sequence)
        self.scheduler.remove(sequence)
        self._num_unfinished_seqs -= 1
        group = sequence.group
        group.unfinished.remove(sequence)
        if not (group.unfinished or group.num_uncreated):
            del self._groups[group.request.id]

    def _recover_from_oom(self, step: _Step) -> list[Delta]:
        """Abort the likely cause. The other sequences are preempted, and keep their answers."""
        deltas = self._process_outputs()
        for request_id in dict.fromkeys(sequence.request.id for sequence in _oom_victims(step)):
            deltas += self.abort(request_id, OUT_OF_MEMORY)
        self.scheduler.preempt_all()
        self.runner.image_embeddings.clear()
        return deltas


def _share_encoder_time(batch: ScheduledBatch, timer: AsyncTimer) -> None:
    for sequence, work in batch.encoder_work:
        if not sequence.has_output:  # Encoding again after a preemption is no prefill.
            sequence.timeline.encodings.append((timer.seconds, work / batch.encoder.work_done))


def _receive_scores(chunks: list[PrefillChunk], host_copy: AsyncHostCopy) -> None:
    arrays, start = host_copy.wait(), 0
    for chunk in chunks:
        if chunk.scored and (scores := chunk.sequence.group.scores):
            scores.receive(*(array[start : start + len(chunk.scored)] for array in arrays))
        start += len(chunk.scored)


def _unqueued_copy(group: SequenceGroup) -> SequenceGroup:
    """It is a copy so that the grammar queue, if it has the original, drops that as aborted."""
    group = copy(group)
    group.unfinished, group.num_created = [], 0
    return group


def _oom_victims(step: _Step) -> list[Sequence]:
    """The sequences to abort. There is always one, or the same step would fail again."""
    batch, sampling = step.batch, step.sampling
    if sampling:
        # This includes all that have a grammar. Their cursors may have advanced, and cannot rewind.
        return [sequence for sequence in sampling if not sequence.request.is_plain] or sampling[-1:]
    if not batch.chunks:
        return batch.decode_seqs[-1:]

    def size(chunk: PrefillChunk) -> tuple[int, int]:
        images = chunk.sequence.images_in(chunk.start, chunk.end)
        return sum(image.num_patches for image in images), chunk.end - chunk.start

    return [max(batch.chunks, key=size).sequence]
