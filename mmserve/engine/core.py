"""The step loop: schedule, run, and report what each sequence gained."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmserve.config import EngineOptions
from mmserve.engine.budgets import budget_for
from mmserve.engine.heap import trim_heap
from mmserve.engine.largest_step import drafted_shape
from mmserve.engine.sizing import start_runner
from mmserve.finish import StopCriteria
from mmserve.grammar.compiler import grammar_vocabulary
from mmserve.grammar.loader import MatcherLoader
from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.request import NAN_LOGITS, OUT_OF_MEMORY, Delta, EngineStats, Request, Usage
from mmserve.runner.loading import Model
from mmserve.runner.runner_output import RunnerOutput
from mmserve.runner.scheduler_output import SchedulerOutput, scheduler_output
from mmserve.runner.verifier import NO_TOKEN
from mmserve.scheduler.plan import Chunk, Limits, Plan, SpecBudget
from mmserve.scheduler.scheduler import Scheduler
from mmserve.scheduler.sequence import Choices, Sequence, SharedParams
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig

logger = logging.getLogger("mmserve")

_LOADING_WAIT_SECONDS = 0.005  # what a new request may lose while the engine waits for a grammar


@dataclass(frozen=True)
class _InFlight:
    """A group whose tokens have not been read yet."""

    sequences: list[Sequence]
    shape: DraftTreeConfig  # as the policy chose it
    download: AsyncHostCopy
    launched: float | None  # set if the step's time says what its shape costs


class Engine:
    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        token_bytes: list[bytes],
        special_tokens: Mapping[int, bytes] | None = None,
        tell_ranks: Callable[[SchedulerOutput], None] | None = None,
    ) -> None:
        self._special_tokens = special_tokens or {}
        self._eos_token_ids, self._token_bytes = model.config.eos_token_ids, token_bytes
        self._model, self._tell_ranks = model, tell_ranks
        budget = budget_for(model, options)
        self.shape_policy, self.overlap = budget.shape_policy(options), budget.overlap
        self.runner, self.info, self.memory_plan = start_runner(model, options, budget)
        self.scheduler = Scheduler(
            Limits(
                num_pages=self.runner.tables.dummy_page,
                max_num_seqs=options.max_num_seqs,
                tokens_per_step=budget.tokens,
                encoder=budget.encoder_limits(model),
                prefix_caching=options.enable_prefix_caching,
                stream_rows=budget.stream_rows(options),
            )
        )
        self.on_finish: Callable[[Sequence], None] | None = None  # while it still has its pages
        self.on_encode: Callable[[], None] | None = None  # before a step with images runs
        self._in_flight: list[_InFlight] = []
        self._last_read = 0.0
        self._open: dict[str, Choices] = {}
        self._num_open_choices = 0
        self._matchers = MatcherLoader(grammar_vocabulary(token_bytes, self._eos_token_ids))
        self._loading: dict[Future[Any], list[Choices]] = {}  # queued once their grammar is here
        self._counters = EngineStats()

    @property
    def is_idle(self) -> bool:
        return not self._open

    @property
    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return replace(
            self._counters,
            num_running=len(scheduler.running),
            num_waiting=self._num_open_choices - len(scheduler.running),
            kv_cache_usage=1 - scheduler.pool.num_free / scheduler.pool.num_pages,
            num_preemptions=scheduler.num_preemptions,
        )

    def add(self, *requests: Request) -> None:
        """Several requests must have the same grammar and params, apart from their seeds."""
        params, grammar = requests[0].params, requests[0].grammar
        stops = StopCriteria(params, self._eos_token_ids, self._token_bytes, self._special_tokens)
        shared = SharedParams(params, stops)
        prompts = [Choices(request, shared) for request in requests]
        self._open |= {choices.request.id: choices for choices in prompts}
        self._num_open_choices += len(requests) * params.n
        if grammar:
            self._loading.setdefault(self._matchers.load(grammar), []).extend(prompts)
        else:
            for choices in prompts:
                self.scheduler.add(choices)

    def abort(self, request_id: str, problem: str = "") -> list[Delta]:
        if not (choices := self._open.get(request_id)):
            return []
        deltas = []
        for sequence in list(choices.open):
            sequence.finisher.abort(problem)
            deltas.append(self._report(sequence))
        if count := choices.num_unmade:
            self._num_open_choices -= count
            del self._open[request_id]
            first, usage = choices.num_made, Usage(0, 0, 0, 0, 0)
            deltas.append(Delta(request_id, first, "", [], "abort", usage, problem, count))
        if digests := self.scheduler.abandon_images():
            self.runner.forward(self._issue(SchedulerOutput(digests_to_drop=digests)))
            trim_heap()
        return deltas

    def flush_cache(self) -> None:
        self.scheduler.pool.forget_keys()
        self.runner.forward(
            self._issue(SchedulerOutput(digests_to_drop=self.scheduler.encoder_cache.clear()))
        )

    def step(self) -> list[Delta]:
        if not self._loading:
            return self._run_step()
        scheduler = self.scheduler
        if not (scheduler.running or scheduler.waiting):
            wait(self._loading, _LOADING_WAIT_SECONDS, FIRST_COMPLETED)
        deltas = self._queue_loaded()
        return deltas + self._run_step() if scheduler.running or scheduler.waiting else deltas

    def _queue_loaded(self) -> list[Delta]:
        """Queue each request whose grammar is ready, and end any whose grammar failed to load."""
        deltas = []
        for loading, prompts in list(self._loading.items()):
            prompts = [one for one in prompts if self._open.get(one.request.id) is one]
            if prompts and not loading.done():
                continue
            del self._loading[loading]
            if not prompts:
                loading.cancel()
            elif error := loading.exception():
                logger.error("a grammar failed to load: %s", type(error).__name__)
                deltas += [delta for one in prompts for delta in self.abort(one.request.id)]
            else:
                for choices in prompts:
                    choices.shared.new_matcher = loading.result().new_matcher
                    self.scheduler.add(choices)
        return deltas

    def _run_step(self) -> list[Delta]:
        """With overlap, the last step is read and reported while the decoder runs this one."""
        started: float | None = time.perf_counter()
        load = sum([sequence.is_decoding for sequence in self.scheduler.running])
        choice = self.shape_policy.choose(load)
        shape = drafted_shape(self._model, choice)
        room = SpecBudget(
            shape.tokens, shape.slots, shape.depth + 1, bool(self.runner.drafter.aux_hidden_layers)
        )
        plan = self.scheduler.schedule(room)
        if plan.chunks or plan.encoder.work_done or len(plan.streams) < load:
            started = None
        self._counters.num_steps += bool(plan.chunks or plan.streams or plan.encoder.work_done)
        if plan.admitted and plan.encoder.work_done and self.on_encode:
            self.on_encode()
        deltas: list[Delta] = []
        sampling: list[Sequence] = []
        try:
            finished_prefills, streams = self.runner.forward(
                self._issue(scheduler_output(plan, shape))
            )
            deltas = self._read_results()
            if finished_prefills:
                download = self.runner.conclude(
                    finished_prefills, sampling := plan.finished_prefills
                )
                self._in_flight.append(_InFlight(plan.finished_prefills, NO_DRAFT, download, None))
            if streams:
                download = self.runner.conclude(streams, sampling := plan.streams)
                self._in_flight.append(_InFlight(plan.streams, choice, download, started))
        except torch.OutOfMemoryError as error:
            if self._tell_ranks:  # the others are in mid-step, and cannot be called back
                raise
            logger.error("A step ran out of memory: %s", error)
            return deltas + self._recover(_blamed(plan, sampling))
        if any(image_slice.share == 1 for image_slice in plan.encoder.slices):
            trim_heap()
        return deltas if self.overlap else self._read_results()

    def _recover(self, blamed: list[Sequence]) -> list[Delta]:
        """The blamed requests get an error. The others start over, and keep their answers."""
        deltas = self._read_results()
        for request_id in dict.fromkeys(sequence.request.id for sequence in blamed):
            deltas += self.abort(request_id, OUT_OF_MEMORY)
        self.scheduler.restart()
        self.runner.image_embeddings.clear()
        return deltas

    def _issue(self, orders: SchedulerOutput) -> SchedulerOutput:
        if self._tell_ranks:
            self._tell_ranks(orders)
        return orders

    def _read_results(self) -> list[Delta]:
        groups, self._in_flight, deltas = self._in_flight, [], []
        for group in groups:
            outcomes, gain, now = (
                RunnerOutput(group.download),
                group.shape.depth + 1,
                time.perf_counter(),
            )
            # Those that have ended since the launch ran one step too many, which is discarded.
            live = [item for item in enumerate(group.sequences) if not item[1].finisher.reason]
            # A step in which the drafter found nothing says nothing of what this shape costs.
            is_typical = gain == 1 or any(outcomes.num_drafts)
            if group.launched and is_typical and len(live) == len(group.sequences):
                seconds = now - max(group.launched, self._last_read)
                self.shape_policy.observe(group.shape, seconds, outcomes.paths(len(live)))
            self._last_read = now
            for place, sequence in live:
                self._append(sequence, outcomes, place)
                self.scheduler.commit(sequence, gain)
                deltas.append(self._report(sequence))
        if count := len({delta.request_id for delta in deltas if delta.problem == NAN_LOGITS}):
            logger.error("The logits of %d requests are NaN or infinite", count)
        return deltas

    def _append(self, sequence: Sequence, outcomes: RunnerOutput, place: int) -> None:
        counters, finisher = self._counters, sequence.finisher
        if not sequence.num_steps and not sequence.index:
            counters.prompt_tokens += len(sequence.request.prompt.token_ids)
            counters.cached_tokens += sequence.num_cached_tokens or 0
        accepted = -1
        for token in outcomes.tokens(place, sequence):
            if token.id == NO_TOKEN:
                finisher.abort(NAN_LOGITS)
                return
            sequence.append(token)
            accepted += 1
            if finisher.reason:
                break
        sequence.num_steps += 1
        if sequence.matcher:
            sequence.note_mask_time(sequence.matcher.take_seconds())
        counters.generation_tokens += accepted + 1
        if num_drafts := outcomes.num_drafts[place]:
            sequence.num_drafted_tokens += num_drafts
            counters.drafts += 1
            counters.draft_tokens += num_drafts
            counters.accepted_draft_tokens += accepted

    def _report(self, sequence: Sequence) -> Delta:
        """What the sequence has released. If it has finished, it leaves the engine here."""
        request_id, finisher = sequence.request.id, sequence.finisher
        text, tokens = finisher.take()
        if not finisher.reason:
            return Delta(request_id, sequence.index, text, tokens)
        if self.on_finish:
            self.on_finish(sequence)
        self.scheduler.remove(sequence)
        self._num_open_choices -= 1
        sequence.choices.open.remove(sequence)
        if not (sequence.choices.open or sequence.choices.num_unmade):
            del self._open[request_id]
        accepted = finisher.num_tokens - sequence.num_steps
        usage = Usage(
            completion_tokens=finisher.num_tokens,
            cached_tokens=sequence.num_cached_tokens or 0,
            steps=sequence.num_steps,
            accepted_draft_tokens=accepted,
            rejected_draft_tokens=sequence.num_drafted_tokens - accepted,
        )
        return Delta(
            request_id, sequence.index, text, tokens, finisher.reason, usage, finisher.problem
        )


def _blamed(plan: Plan, sampling: list[Sequence]) -> list[Sequence]:
    """Who a step's lack of memory is due to. It is never nobody, or the step would come again."""
    if sampling:  # any with a grammar are among these, and may have advanced it already
        return [sequence for sequence in sampling if not sequence.request.is_plain] or sampling[-1:]
    if not plan.chunks:
        return plan.streams[-1:]

    def size(chunk: Chunk) -> tuple[int, int]:
        images = chunk.sequence.images_in(chunk.start, chunk.end)
        return sum(image.num_patches for image in images), chunk.end - chunk.start

    return [max(plan.chunks, key=size).sequence]
