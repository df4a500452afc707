"""The scheduler under a fake runner, whose KV slots hold all that their values would depend on."""

import itertools
import random
from collections import Counter

import pytest

from mmserve.config import PAGE_SIZE
from mmserve.request import MediaSpan, Prompt, Request, SamplingParams, Token
from mmserve.scheduler.encoder_cache import EncoderLimits
from mmserve.scheduler.plan import Chunk, Limits, SpecBudget
from mmserve.scheduler.scheduler import Scheduler
from support.choices import choices_of

IMAGE_TOKEN = 2
PLAIN = SpecBudget()
ROOMY = Limits(num_pages=200, max_num_seqs=16, tokens_per_step=32, encoder=EncoderLimits(40, 60))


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
    return list(itertools.accumulate(inputs, lambda *pair: hash(pair), initial=salt))[1:]


class FakeEngine:
    """Executes plans as the runner does, and checks every one."""

    def __init__(self, limits=ROOMY, seed=0, overlap=False):
        self.limits, self.scheduler, self.overlap = limits, Scheduler(limits), overlap
        self.random = random.Random(seed)
        self.prompts, self.slots, self.embeddings, self.unfinished = [], {}, {}, {}
        self.tokens, self.pages = {}, {}  # the device's tables, by row
        self.in_flight, self.num_encodings, self.num_slices = [], 0, 0
        self._ids = map(str, itertools.count())

    @property
    def open(self):
        return [sequence for choices in self.prompts for sequence in choices.open]

    def add(self, prompt, max_tokens=1, salt="", n=1, client=""):
        """Returns the first choice."""
        params = SamplingParams(n=n)
        request = Request(next(self._ids), prompt, params, max_tokens, salt, client_id=client)
        self.prompts.append(choices_of(request))
        self.scheduler.add(self.prompts[-1])
        return self.prompts[-1].open[0]

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        sequence.choices.open.remove(sequence)
        for digest in self.scheduler.abandon_images():
            del self.unfinished[digest]

    def steps_until(self, sequence, draft=PLAIN):
        """How many steps it takes to finish."""
        for count in range(1, 5000):
            self.step(draft)
            if sequence.finisher.reason:
                return count
        pytest.fail("the sequence never finishes")

    def flush(self):
        self.scheduler.pool.forget_keys()
        self.scheduler.encoder_cache.clear()
        self.embeddings.clear()

    def finish(self, draft=PLAIN):
        for _ in range(5000):
            if not self.open:
                return
            self.step(draft)
        pytest.fail("some sequences never finish")

    def step(self, draft=PLAIN):
        plan = self.scheduler.schedule(draft)
        assert plan.chunks or plan.streams or plan.admitted or plan.encoder.slices or self.in_flight
        for sequence in plan.admitted:
            self.tokens[sequence.row] = list(sequence.token_ids)
        assert len({entry[:2] for entry in plan.new_pages}) == len(plan.new_pages)
        self.pages |= {(row, place): page for row, place, page in plan.new_pages}
        ends = [len(self.tokens[stream.row]) for stream in plan.streams]
        roots = [
            Chunk(stream, end - 1, end) for stream, end in zip(plan.streams, ends, strict=True)
        ]
        self._check_budgets(plan, draft)
        self._check_pages(plan.chunks + roots)
        for image in [*plan.encoder.images, *filter(None, map(self._slice, plan.encoder.slices))]:
            assert image.digest not in self.embeddings
            self.embeddings[image.digest] = image.num_tokens
            self.num_encodings += 1
        # All are read before any is written: no chunk may count on a page that another is filling.
        for chunk in plan.chunks + roots:
            self._read(chunk, draft)
        results = [self._write(chunk, plan, draft) for chunk in plan.chunks + roots]
        for digest in plan.digests_to_drop:
            del (self.unfinished if digest in self.unfinished else self.embeddings)[digest]
        sizes = [image.num_patches for image, _ in self.unfinished.values()]
        assert sum(sizes) <= 2 * max(sizes, default=0)
        held = sum(self.embeddings.values())
        assert held == self.scheduler.encoder_cache.num_tokens
        assert held <= self.limits.encoder.cache_tokens or len(self.embeddings) == 1
        if self.overlap:
            results, self.in_flight = self.in_flight, results
        for sequence, token_ids, gain in results:
            if token_ids and sequence in sequence.choices.open:
                for token_id in token_ids:
                    sequence.append(Token(token_id))
                self.scheduler.commit(sequence, gain)
                if sequence.finisher.reason:
                    self.remove(sequence)
        return plan

    def _slice(self, order):
        """The image, if this is its last slice."""
        assert (order.image is None) == (order.digest in self.unfinished)
        image, share = self.unfinished.pop(order.digest, (order.image, 0))
        assert share < order.share <= 1
        self.num_slices += 1
        if order.share < 1:
            self.unfinished[order.digest] = image, order.share
        return image if order.share == 1 else None

    def _check_budgets(self, plan, draft):
        rows = [draft.rows] * len(plan.streams) + [c.end - c.start for c in plan.chunks]
        assert sum(rows) <= self.limits.tokens_per_step or rows == [draft.rows]
        assert len({*plan.streams, *(chunk.sequence for chunk in plan.chunks)}) == len(rows)
        encoder, limits = plan.encoder, self.limits.encoder
        assert sum(image.num_patches for image in encoder.images) <= encoder.work_done
        is_one_image = len(encoder.images) == 1 and not limits.work_per_slice
        assert encoder.work_done <= limits.work_per_step or is_one_image
        # A preempted sequence goes on as a stream, or preemption would cost it a draft.
        assert not any(sequence.has_output for sequence in plan.finished_prefills)

    def _check_pages(self, chunks):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert Counter([*running, *waiting]) == Counter(self.open)
        assert len({s.row for s in running} & {*range(self.limits.max_num_seqs)}) == len(running)
        assert not any(sequence.pages for sequence in waiting)
        holders = Counter(page for sequence in running for page in sequence.pages)
        assert len(holders) + self.scheduler.pool.num_free == self.limits.num_pages
        for chunk in chunks:
            written = max(chunk.start, chunk.sequence.num_shared_tokens)
            assert all(holders[page] == 1 for page in chunk.sequence.pages[written // PAGE_SIZE :])

    def _read(self, chunk, draft):
        sequence, token_ids = chunk.sequence, self.tokens[chunk.sequence.row]
        assert chunk.start < chunk.end <= len(token_ids)
        known = max(chunk.start, sequence.num_shared_tokens)
        found = [self.slots.get(self._slot(sequence, index)) for index in range(known)]
        assert found == contents(sequence, token_ids)[:known]
        for image in sequence.request.prompt.images:
            if image.offset < chunk.end and chunk.start < image.end:
                assert image.digest in self.embeddings
        if draft.needs_features and chunk.start:
            assert self.slots.get(("feature", sequence.row)) == found[chunk.start - 1] or (
                chunk.start == sequence.num_shared_tokens - 1
            )

    def _write(self, chunk, plan, draft):
        sequence, end, new, gain = chunk.sequence, chunk.end, [], 1
        token_ids = self.tokens[sequence.row]
        if sequence in plan.streams:
            gain = draft.gain
            for index in range(end, end + draft.slots):
                self.slots[self._slot(sequence, index)] = "a draft"
        if sequence in plan.streams + plan.finished_prefills:
            most = max(1, min(gain, sequence.max_length - end))
            # Mostly alike, so that answers share pages too.
            new = [int(self.random.random() < 0.03) for _ in range(self.random.randint(1, most))]
            token_ids += new
            end = len(token_ids) - 1
        values = contents(sequence, token_ids)
        for index in range(max(chunk.start, sequence.num_shared_tokens), end):
            self.slots[self._slot(sequence, index)] = values[index]
        self.slots["feature", sequence.row] = values[end - 1]
        return sequence, new, gain

    def _slot(self, sequence, index):
        page = self.pages[sequence.row, index // PAGE_SIZE]
        assert page == sequence.pages[index // PAGE_SIZE]
        return page, index % PAGE_SIZE
