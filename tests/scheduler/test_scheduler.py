"""The scheduler under a fake runner, whose KV slots hold all that their values would depend on."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from mmserve.config import PAGE_SIZE
from mmserve.finish import Finisher
from mmserve.request import ImageSpan, Prompt, Request, SamplingParams, Token
from mmserve.scheduler.scheduler import Chunk, DraftRoom, Limits, Scheduler
from mmserve.scheduler.sequence import Sequence

IMAGE_TOKEN = 2
PLAIN = DraftRoom()
ROOMY = Limits(
    num_pages=200, max_num_seqs=16, tokens_per_step=32, patches_per_step=40, encoder_cache_tokens=60
)


def prompt_of(*parts):
    """Parts are lists of token ids, and images as (name, tokens)."""
    token_ids, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            digest = repr(part).encode().ljust(32)
            images.append(ImageSpan(len(token_ids), part[1], digest, None, (part[1], 1)))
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
        self.open, self.slots, self.embeddings = [], {}, {}
        self.tokens, self.pages = {}, {}  # the device's tables, by row
        self.in_flight, self.num_encodings = [], 0

    def add(self, prompt, max_tokens=1, salt=""):
        request = Request("id", prompt, SamplingParams(), max_tokens, salt)
        self.open.append(Sequence(request, 0, Finisher(request, (), [b""] * 3)))
        self.scheduler.waiting.append(self.open[-1])
        return self.open[-1]

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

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
        assert plan.chunks or plan.streams or plan.admitted or self.in_flight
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
        for image in plan.images_to_encode:
            assert image.digest not in self.embeddings
            self.embeddings[image.digest] = image.num_tokens
            self.num_encodings += 1
        # All are read before any is written: no chunk may count on a page that another is filling.
        for chunk in plan.chunks + roots:
            self._read(chunk, draft)
        results = [self._write(chunk, plan, draft) for chunk in plan.chunks + roots]
        for digest in plan.digests_to_drop:
            del self.embeddings[digest]
        held = sum(self.embeddings.values())
        assert held == self.scheduler.encoder_cache.num_tokens
        assert held <= self.limits.encoder_cache_tokens or len(self.embeddings) == 1
        if self.overlap:
            results, self.in_flight = self.in_flight, results
        for sequence, token_ids, gain in results:
            if token_ids and sequence in self.open:
                for token_id in token_ids:
                    sequence.append(Token(token_id))
                self.scheduler.commit(sequence, gain)
                if sequence.finisher.reason:
                    self.remove(sequence)
        return plan

    def _check_budgets(self, plan, draft):
        rows = [draft.rows] * len(plan.streams) + [c.end - c.start for c in plan.chunks]
        assert sum(rows) <= self.limits.tokens_per_step or rows == [draft.rows]
        assert len({*plan.streams, *(chunk.sequence for chunk in plan.chunks)}) == len(rows)
        patches = [image.num_patches for image in plan.images_to_encode]
        assert sum(patches) <= self.limits.patches_per_step or len(patches) == 1
        # A preempted sequence goes on as a stream, or preemption would cost it a draft.
        assert not any(sequence.has_output for sequence in plan.starters)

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
        if sequence in plan.streams + plan.starters:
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


def random_prompt(draw):
    """From few parts, so that prompts often share a prefix or differ only in an image."""
    parts = [[0], [0] * 15, [0] * 16, [1] * 7, ("a", 8), ("b", 8), ("c", 16), ("d", 16), ("e", 35)]
    return prompt_of(*draw.choices(parts, [1, 2, 4, 1, 1, 1, 2, 2, 1], k=draw.randint(1, 3)))


def test_random_traffic_in_a_tight_pool():
    seen = Counter()
    for seed in range(120):
        draw = random.Random(seed)
        limits = Limits(
            num_pages=draw.choice([9, 12, 30]),
            max_num_seqs=draw.choice([1, 4, 16]),
            tokens_per_step=draw.choice([3, 16, 17, 100]),
            patches_per_step=draw.choice([1, 20, 100]),
            encoder_cache_tokens=draw.choice([10, 40, 500]),
            prefix_caching=draw.random() < 0.9,
        )
        has_head = draw.random() < 0.5
        drafts = [DraftRoom(*room, has_head) for room in ((1, 0, 1), (4, 3, 4), (8, 15, 8))]
        drafts = draw.choice([drafts, *([draft] for draft in drafts)])
        engine, sequences = FakeEngine(limits, seed, overlap=seed % 2), []
        for _ in range(60):
            if draw.random() < 0.25:
                prompt, salt = random_prompt(draw), draw.choice(["", "", "salt"])
                room = (limits.num_pages - 1) * PAGE_SIZE - len(prompt.token_ids)
                limit = min(room, draw.choice([1, 5, 20, 70]))
                sequences += [engine.add(prompt, limit, salt) for _ in range(draw.choice([1, 3]))]
            if engine.open and draw.random() < 0.08:
                engine.remove(draw.choice(engine.open))
            if draw.random() < 0.02:
                engine.flush()
            if engine.open:
                engine.step(draw.choice(drafts))
        engine.finish(drafts[-1])
        assert engine.scheduler.pool.num_free == limits.num_pages
        hits = sum(bool(sequence.num_cached_tokens) for sequence in sequences)
        assert limits.prefix_caching or not hits
        seen.update(hits=hits, preemptions=engine.scheduler.num_preemptions)
    assert min(seen["hits"], seen["preemptions"]) > 100


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (32, 16), (33, 32)])
@pytest.mark.parametrize("draft", [PLAIN, DraftRoom(4, 3, 4, needs_features=True)])
def test_twins_share_all_whole_pages_before_their_last_token(draft, length, cached):
    engine = FakeEngine()
    twins = [engine.add(prompt_of([0] * length), 3) for _ in range(3)]
    engine.finish(draft)
    assert [twin.num_cached_tokens for twin in twins] == [0, cached, cached]


@pytest.mark.parametrize(
    ("image", "salt", "cached"), [("a", "", 48), ("b", "", 16), ("a", "salt", 0)]
)
def test_a_hit_ends_where_the_image_or_the_salt_differs(image, salt, cached):
    engine = FakeEngine()
    engine.add(prompt_of([0] * 20, ("a", 30)))
    engine.finish()
    second = engine.add(prompt_of([0] * 20, (image, 30)), salt=salt)
    engine.finish()
    assert second.num_cached_tokens == cached


def test_an_image_above_every_budget_is_encoded_once_and_read_in_chunks():
    engine = FakeEngine()
    sequence = engine.add(prompt_of([0] * 3, ("huge", 500), [1]))
    engine.finish()
    assert (sequence.finisher.reason, engine.num_encodings) == ("length", 1)


def test_a_stream_moves_in_every_step_while_images_arrive():
    engine = FakeEngine()
    stream = engine.add(prompt_of([0] * 5), 50)
    for step in range(50):
        engine.add(prompt_of((step, 35), (-step, 30)))
        engine.step()
        assert stream.finisher.num_tokens == step + 1
    assert engine.num_encodings > 20


def test_streams_whose_drafts_overfill_a_step_take_turns():
    engine, draft = FakeEngine(), DraftRoom(rows=10, slots=9, gain=10)  # three fit
    streams = [engine.add(prompt_of([0]), 200) for _ in range(9)]
    engine.step(draft)
    for _ in range(4):
        served = [stream for _ in range(3) for stream in engine.step(draft).streams]
        assert Counter(served) == Counter(streams)


def test_pages_are_taken_on_demand_and_the_newest_gives_way():
    engine = FakeEngine(replace(ROOMY, num_pages=4))
    sequences = [engine.add(prompt_of([0] * 4), 60, salt) for salt in "abcd"]
    engine.step()
    assert engine.scheduler.running == sequences
    while not engine.scheduler.num_preemptions:
        engine.step()
    assert (engine.scheduler.running, [*engine.scheduler.waiting]) == (sequences[:2], sequences[2:])
    engine.finish()


def test_a_lost_page_is_reported_when_the_engine_falls_idle():
    engine = FakeEngine()
    sequence = engine.add(prompt_of([0]), 5)
    engine.step()
    engine.scheduler.pool.acquire(1)
    with pytest.raises(RuntimeError, match="1 KV pages were lost"):
        engine.remove(sequence)
