"""Pages, caches and budgets, under a fake runner that checks every batch."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from mmserve.config import PAGE_SIZE
from mmserve.scheduler import states
from mmserve.scheduler.batch import SchedulerLimits, SpecBudget
from mmserve.scheduler.encoder_cache import EncoderLimits
from support.fake_engine import PLAIN, ROOMY, FakeEngine, prompt_of


def random_prompt(draw):
    """From few parts, so that prompts often share a prefix or differ only in an image."""
    parts = [[0], [0] * 15, [0] * 16, [1] * 7, ("a", 8), ("b", 8), ("c", 16), ("d", 16), ("e", 35)]
    return prompt_of(*draw.choices(parts, [1, 2, 4, 1, 1, 1, 2, 2, 1], k=draw.randint(1, 3)))


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_random_traffic_in_a_tight_pool(monkeypatch, is_hybrid):
    monkeypatch.setattr(states, "PROMPT_INTERVAL", 3)
    monkeypatch.setattr(states, "ANSWER_INTERVAL", 1)
    seen = Counter()
    for seed in range(120):
        draw = random.Random(seed)
        limits = SchedulerLimits(
            num_pages=draw.choice([9, 12, 30]),
            max_num_seqs=draw.choice([1, 4, 16]),
            max_num_batched_tokens=draw.choice([3, 16, 17, 100]),
            encoder=EncoderLimits(
                work_per_step=(work := draw.choice([2, 20, 100])),
                cache_tokens=draw.choice([10, 40, 500]),
                work_per_slice=draw.choice([None, work, work // 2]),
            ),
            prefix_caching=draw.random() < 0.9,
        )
        has_head = draw.random() < 0.5
        if is_hybrid:
            sizes = states.StateLimits(draw.choice([1, 3, 6, 40]), frozenset([1]), has_head)
            limits = replace(limits, states=sizes)
        specs = [SpecBudget(*sizes, has_head) for sizes in ((1, 0, 1), (4, 3, 4), (8, 15, 8))]
        specs = draw.choice([specs, *([spec] for spec in specs)])
        engine, sequences = FakeEngine(limits, seed, overlap=seed % 2), []
        for _ in range(60):
            if draw.random() < 0.25:
                prompt, salt = random_prompt(draw), draw.choice(["", "", "salt"])
                tokens_left = (limits.num_pages - 1) * PAGE_SIZE - len(prompt.token_ids)
                limit = min(tokens_left, draw.choice([1, 5, 20, 70]))
                for _ in range(draw.choice([1, 1, 3])):
                    n, client = draw.choice([1, 1, 4]), draw.choice(["", "", "a", "b"])
                    scored = seed % 3 == len(sequences) % 2 == 0
                    sequences.append(engine.add(prompt, limit, salt, n, client, scored))
            if engine.open and draw.random() < 0.08:
                engine.remove(draw.choice(engine.open))
            if draw.random() < 0.02:
                engine.flush()
            if engine.open:
                engine.step(draw.choice(specs))
        engine.finish(specs[-1])
        assert engine.scheduler.pool.num_free == limits.num_pages
        assert not engine.unfinished
        hits = sum(bool(sequence.num_cached_tokens) for sequence in sequences)
        assert limits.prefix_caching or not hits
        seen.update(hits=hits, preemptions=engine.scheduler.num_preemptions)
        seen.update(slices=engine.num_slices, scored=len(engine.num_scored))
    assert min(seen["hits"], seen["preemptions"], seen["slices"], seen["scored"]) > 100


def test_scored_prompts_with_one_opening_share_a_step_and_then_its_cached_pages():
    engine = FakeEngine(replace(ROOMY, max_num_batched_tokens=200))
    for _ in range(2):
        prompts = [prompt_of([0] * 32, [ending]) for ending in range(4)]
        sequences = [engine.add(prompt, 3, scored=True) for prompt in prompts]
        assert engine.step().finished_prefills == sequences
        pages = {page for sequence in sequences for page in sequence.pages}
        engine.finish()
    assert len(pages) == 2 + 4


def test_choices_wait_for_the_one_that_scores_their_prompt():
    engine = FakeEngine(replace(ROOMY, encoder=EncoderLimits(40, 60, work_per_slice=10)))
    engine.add(prompt_of([0] * 3, ("sliced", 35), [1] * 59), n=4, scored=True)
    chunks = []
    while engine.open:
        chunks += engine.step().chunks
    assert sum(chunk.end - chunk.start for chunk in chunks) == 97 + 3


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (32, 16), (33, 32)])
@pytest.mark.parametrize("spec", [PLAIN, SpecBudget(4, 3, 4, needs_hidden_states=True)])
def test_equal_prompts_share_all_whole_pages_before_their_last_token(spec, length, cached):
    engine = FakeEngine()
    sequences = [engine.add(prompt_of([0] * length), 3) for _ in range(3)]
    engine.finish(spec)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, cached, cached]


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


def test_a_decode_moves_in_every_step_while_images_arrive():
    engine = FakeEngine()
    sequence = engine.add(prompt_of([0] * 5), 50)
    for step in range(50):
        engine.add(prompt_of((step, 35), (-step, 30)))
        engine.step()
        assert sequence.finisher.num_tokens == step + 1
    assert engine.num_encodings > 20


def test_decodes_whose_drafts_overfill_a_step_run_round_robin():
    engine, spec = (
        FakeEngine(),
        SpecBudget(num_tokens=10, num_lookahead_slots=9, max_new_tokens=10),
    )  # three fit
    decode_seqs = [engine.add(prompt_of([0]), 200) for _ in range(9)]
    engine.step(spec)
    for _ in range(4):
        served = [sequence for _ in range(3) for sequence in engine.step(spec).decode_seqs]
        assert Counter(served) == Counter(decode_seqs)


def test_pages_are_taken_on_demand_and_the_newest_gives_way():
    engine = FakeEngine(replace(ROOMY, num_pages=4))
    sequences = [engine.add(prompt_of([0] * 4), 60, salt) for salt in "abcd"]
    engine.step()
    assert engine.scheduler.running == sequences
    while not engine.scheduler.num_preemptions:
        engine.step()
    assert engine.scheduler.running == sequences[:2]
    assert [*engine.scheduler.waiting.in_order()] == sequences[2:]
    engine.finish()


def test_a_lost_page_is_reported_when_the_engine_falls_idle():
    engine = FakeEngine()
    sequence = engine.add(prompt_of([0]), 5)
    engine.step()
    engine.scheduler.pool.allocate(1)
    with pytest.raises(RuntimeError, match="1 KV pages were lost"):
        engine.remove(sequence)
