"""The scheduler under a fake runner, whose KV slots and states hold a hash of their inputs."""

import functools
import itertools
import random
from collections import Counter

import pytest

from mmserve.config import PAGE_SIZE
from mmserve.request import MediaSpan, Prompt, Request, Token
from mmserve.sampling_params import SamplingParams
from mmserve.scheduler.batch import PrefillChunk, SchedulerLimits, SpecBudget
from mmserve.scheduler.encoder_cache import EncoderLimits
from mmserve.scheduler.scheduler import Scheduler
from support.choices import group_of

IMAGE_TOKEN = 2
PLAIN = SpecBudget()
ROOMY = SchedulerLimits(
    num_pages=200, max_num_seqs=16, max_num_batched_tokens=32, encoder=EncoderLimits(40, 60)
)


def prompt_of(*parts):
    """Parts are lists of token ids, and images as (name, tokens)."""
    token_ids, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            digest = repr(part).encode().ljust(32)
            images.append(MediaSpan(len(token_ids), part[1], digest, None, (1, part[1], 1)))
            part = [IMAGE_TOKEN] * part[1]
        token_ids += part
    return Prompt(token_ids, tuple(images))


def contents(sequence, token_ids):
    """For each token, a hash of the salt, the tokens and the images up to it."""
    inputs = list(token_ids)
    for image in sequence.request.prompt.images:
        inputs[image.offset : image.end] = [(image.digest, i) for i in range(image.num_tokens)]
    salt = sequence.request.cache_salt
    return _running_hashes(salt, tuple(inputs))


@functools.lru_cache(maxsize=256)
def _running_hashes(salt, inputs):
    return list(itertools.accumulate(inputs, lambda *pair: hash(pair), initial=salt))[1:]


class FakeEngine:
    """Executes batches as the runner does, and checks every one."""

    def __init__(self, limits=ROOMY, seed=0, overlap=False):
        self.limits, self.scheduler, self.overlap = limits, Scheduler(limits), overlap
        self.random = random.Random(seed)
        self.prompts, self.slots, self.embeddings, self.unfinished = [], {}, {}, {}
        self.tokens, self.pages = {}, {}  # the device's tables, by req_index
        self.states, self.next_snapshots = {}, {}  # by slot, and by req_index
        self.in_flight, self.num_encodings, self.num_slices = [], 0, 0
        self.num_scored = Counter()  # rows, by request
        self._ids = map(str, itertools.count())

    @property
    def open(self):
        return [sequence for group in self.prompts for sequence in group.unfinished]

    def add(self, prompt, max_tokens=1, salt="", n=1, client="", scored=False):
        """Returns the first choice."""
        params = SamplingParams(n=n, prompt_logprobs=0 if scored else None)
        request = Request(next(self._ids), prompt, params, max_tokens, salt, client_id=client)
        self.prompts.append(group_of(request))
        self.scheduler.add(self.prompts[-1])
        return self.prompts[-1].unfinished[0]

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        sequence.group.unfinished.remove(sequence)
        for digest in self.scheduler.abandon_images():
            del self.unfinished[digest]

    def steps_until(self, sequence, spec=PLAIN):
        """How many steps it takes to finish."""
        for count in range(1, 5000):
            self.step(spec)
            if sequence.finisher.reason:
                return count
        pytest.fail("the sequence never finishes")

    def flush(self):
        self.scheduler.reset_prefix_cache()
        self.scheduler.encoder_cache.clear()
        self.embeddings.clear()

    def finish(self, spec=PLAIN):
        for _ in range(5000):
            if not self.open:
                return
            self.step(spec)
        pytest.fail("some sequences never finish")

    def step(self, spec=PLAIN):
        batch = self.scheduler.schedule(spec)
        assert (
            batch.chunks
            or batch.decode_seqs
            or batch.new_seqs
            or batch.encoder.slices
            or self.in_flight
        )
        for sequence in batch.new_seqs:
            self.tokens[sequence.req_index] = list(sequence.token_ids)
            self.next_snapshots[sequence.req_index] = []
            if sequence.snapshot_slot >= 0:
                self.states[sequence.state_slot] = self.states[sequence.snapshot_slot]
        for req_index, *snapshot in batch.decode_snapshots:
            self.next_snapshots[req_index] = [snapshot]
        assert len({entry[:2] for entry in batch.new_pages}) == len(batch.new_pages)
        self.pages |= {
            (req_index, page_index): page for req_index, page_index, page in batch.new_pages
        }
        ends = [len(self.tokens[sequence.req_index]) for sequence in batch.decode_seqs]
        roots = [
            PrefillChunk(sequence, end - 1, end, self.next_snapshots[sequence.req_index])
            for sequence, end in zip(batch.decode_seqs, ends, strict=True)
        ]
        self._check_budgets(batch, spec)
        self._check_pages(batch.chunks + roots)
        self._check_scores(batch)
        for image in [*batch.encoder.images, *filter(None, map(self._slice, batch.encoder.slices))]:
            assert image.digest not in self.embeddings
            self.embeddings[image.digest] = image.num_tokens
            self.num_encodings += 1
        # All are read before any is written: no chunk may count on a page that another is filling.
        for chunk in batch.chunks + roots:
            self._read(chunk, spec)
        results = [self._write(chunk, batch, spec) for chunk in batch.chunks + roots]
        for digest in batch.digests_to_drop:
            del (self.unfinished if digest in self.unfinished else self.embeddings)[digest]
        sizes = [image.num_patches for image, _ in self.unfinished.values()]
        assert sum(sizes) <= 2 * max(sizes, default=0)
        held = sum(self.embeddings.values())
        assert held == self.scheduler.encoder_cache.num_tokens
        assert held <= self.limits.encoder.cache_tokens or len(self.embeddings) == 1
        if self.overlap:
            results, self.in_flight = self.in_flight, results
        for sequence, token_ids, max_new_tokens in results:
            if token_ids and sequence in sequence.group.unfinished:
                for token_id in token_ids:
                    sequence.append(Token(token_id))
                self.scheduler.commit(sequence, max_new_tokens)
                if sequence.finisher.reason:
                    self.remove(sequence)
        return batch

    def _slice(self, image_slice):
        """The image, if this is its last slice."""
        assert (image_slice.image is None) == (image_slice.digest in self.unfinished)
        image, progress = self.unfinished.pop(image_slice.digest, (image_slice.image, 0))
        assert progress < image_slice.progress <= 1
        self.num_slices += 1
        if image_slice.progress < 1:
            self.unfinished[image_slice.digest] = image, image_slice.progress
        return image if image_slice.progress == 1 else None

    def _check_budgets(self, batch, spec):
        token_counts = [spec.num_tokens] * len(batch.decode_seqs) + [
            c.end - c.start for c in batch.chunks
        ]
        assert sum(token_counts) <= self.limits.max_num_batched_tokens or token_counts == [
            spec.num_tokens
        ]
        assert len({*batch.decode_seqs, *(chunk.sequence for chunk in batch.chunks)}) == len(
            token_counts
        )
        encoder, limits = batch.encoder, self.limits.encoder
        assert sum(image.num_patches for image in encoder.images) <= encoder.work_done
        is_one_image = len(encoder.images) == 1 and not limits.work_per_slice
        assert encoder.work_done <= limits.work_per_step or is_one_image
        # A preempted sequence resumes as a decode, or preemption would cost it a draft.
        assert not any(sequence.has_output for sequence in batch.finished_prefills)

    def _check_scores(self, batch):
        """Each row is scored once and in order, and all of them before any choice samples."""
        for chunk in batch.chunks:
            if rows := chunk.scored:
                assert chunk.start <= rows.start == self.num_scored[chunk.sequence.request.id]
                assert rows.stop <= chunk.end
                self.num_scored[chunk.sequence.request.id] = rows.stop
        for request in (sequence.request for sequence in batch.finished_prefills):
            is_scored = request.params.prompt_logprobs is not None
            assert self.num_scored[request.id] == is_scored * (len(request.prompt.token_ids) - 1)

    def _check_pages(self, chunks):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert Counter([*running, *waiting]) == Counter(self.open)
        assert len({s.req_index for s in running} & {*range(self.limits.max_num_seqs)}) == len(
            running
        )
        assert not any(sequence.pages for sequence in waiting)
        ref_counts = Counter(page for sequence in running for page in sequence.pages)
        assert len(ref_counts) + self.scheduler.pool.num_free == self.limits.num_pages
        for chunk in chunks:
            written = max(chunk.start, chunk.sequence.num_shared_tokens)
            assert all(
                ref_counts[page] == 1 for page in chunk.sequence.pages[written // PAGE_SIZE :]
            )

    def _read(self, chunk, spec):
        sequence, token_ids = chunk.sequence, self.tokens[chunk.sequence.req_index]
        assert chunk.start < chunk.end <= len(token_ids)
        known = max(chunk.start, sequence.num_shared_tokens)
        pages = [self._slot(sequence, index)[0] for index in range(0, known, PAGE_SIZE)]
        found = list(map(self.slots.get, itertools.product(pages, range(PAGE_SIZE))))[:known]
        assert found == contents(sequence, token_ids)[:known]
        for image in sequence.request.prompt.images:
            if image.offset < chunk.end and chunk.start < image.end:
                assert image.digest in self.embeddings
        if self.limits.states and chunk.start:
            assert self.states[sequence.state_slot] == found[chunk.start - 1]
        if spec.needs_hidden_states and chunk.start:
            assert self.slots.get(("hidden state", sequence.req_index)) == found[
                chunk.start - 1
            ] or (chunk.start < sequence.num_shared_tokens and (chunk.start + 1) % PAGE_SIZE == 0)

    def _write(self, chunk, batch, spec):
        sequence, end, new, max_new_tokens = chunk.sequence, chunk.end, [], 1
        token_ids = self.tokens[sequence.req_index]
        if sequence in batch.decode_seqs:
            max_new_tokens = spec.max_new_tokens
            for index in range(end, end + spec.num_lookahead_slots):
                self.slots[self._slot(sequence, index)] = "a draft"
        if sequence in batch.decode_seqs + batch.finished_prefills:
            limit = max(1, min(max_new_tokens, sequence.max_length - end))
            # Mostly alike, so that answers share pages too.
            new = [int(self.random.random() < 0.03) for _ in range(self.random.randint(1, limit))]
            token_ids += new
            end = len(token_ids) - 1
        values = contents(sequence, token_ids)
        for index in range(max(chunk.start, sequence.num_shared_tokens), end):
            self.slots[self._slot(sequence, index)] = values[index]
        self.slots["hidden state", sequence.req_index] = values[end - 1]
        self.states[sequence.state_slot] = values[end - 1]
        for index, slot in chunk.snapshots:
            if chunk.start <= index < end:
                self.states[slot] = values[index]
        return sequence, new, max_new_tokens

    def _slot(self, sequence, index):
        page = self.pages[sequence.req_index, index // PAGE_SIZE]
        assert page == sequence.pages[index // PAGE_SIZE]
        return page, index % PAGE_SIZE
