"""Chunks, caches and a tight pool, through the whole engine."""

import numpy as np
import pytest
from PIL import Image

from mmserve.config import PAGE_SIZE
from support.harness import Harness
from support.images import photo, user_turn

WIDE = photo("rocket", (224, 112))  # 32 tokens


@pytest.fixture(params=["none", "tree"])
def make(request, qwen, drafters):
    return lambda **options: Harness(qwen, **drafters[request.param], **options)


def assert_same_in_as_many_steps(answer, expected):
    assert answer == expected
    assert answer.usage.steps == expected.usage.steps


def test_a_chunk_may_end_anywhere_around_an_image(make):
    request = make().request(user_turn("a red cat", WIDE, "what is it"), max_tokens=12)
    expected = make().answer(request)
    for budget in range(1, len(request.prompt.token_ids) + 1):
        assert_same_in_as_many_steps(make(max_num_batched_tokens=budget).answer(request), expected)


def test_a_cached_prefix_may_end_anywhere_around_an_image(make):
    request = make().request(user_turn("a red cat", WIDE, "what is it " * 8), max_tokens=12)
    (image,), expected = request.prompt.images, make().answer(request)
    edges = range(PAGE_SIZE, len(request.prompt.token_ids), PAGE_SIZE)
    assert edges[0] <= image.offset < edges[1] < image.end < edges[-1]
    for edge in edges:
        harness = make(max_num_batched_tokens=PAGE_SIZE)
        first = harness.add(request)
        for _ in range(edge // PAGE_SIZE):
            harness.step()
        harness.abort(first)
        harness.engine.scheduler.encoder_cache.clear()
        harness.engine.runner.image_embeddings.clear()
        answer = harness.answer(request)
        assert answer.usage.cached_tokens == edge
        assert_same_in_as_many_steps(answer, expected)


def test_a_tiny_pool_finishes_many_long_answers(make):
    alone = make()
    requests = [
        alone.request(
            user_turn(photo("cat", (56 + 9 * i, 84)), "go"), max_tokens=100, ignore_eos=True
        )
        for i in range(10)
    ]
    tiny = make(max_total_tokens=192)
    for answer, request in zip(tiny.run(*requests), requests, strict=True):
        assert_same_in_as_many_steps(answer, alone.answer(request))
    assert tiny.engine.stats.num_preemptions


def test_pages_are_not_reserved_for_the_limit(qwen):
    harness = Harness(qwen, max_total_tokens=16384, max_num_batched_tokens=4096)
    for i in range(100):
        harness.add(harness.request([i] * 20, max_tokens=2048, ignore_eos=True))
    for _ in range(20):
        harness.step()
    assert (harness.engine.stats.num_running, harness.engine.stats.num_preemptions) == (100, 0)


def test_lookalike_images_never_share_a_cache_entry(make):
    raw = np.random.default_rng(0).integers(0, 256, 56 * 112 * 3, np.uint8)
    indexed = Image.frombytes("P", (56, 112), raw.tobytes())
    recoloured = indexed.copy()
    indexed.putpalette(raw[:768].tobytes())
    recoloured.putpalette(raw[768:1536].tobytes())
    cases = [
        (photo("cat", (112, 112)), None),
        (photo("coffee", (112, 112)), None),
        (photo("coffee", (112, 112)), {"max_pixels": 56 * 56}),
        (Image.fromarray(raw.reshape(56, 112, 3)), None),
        (Image.fromarray(raw.reshape(112, 56, 3)), None),
        (Image.new("RGB", (56, 112)), None),  # these two have equal patches in another grid
        (Image.new("RGB", (112, 56)), None),
        (indexed, None),
        (recoloured, None),
    ]
    warm, seen = make(), []
    for image, processor in cases:
        request = warm.request(user_turn(image, "what is this " * 6), processor)
        answer = warm.answer(request)
        assert answer == make().answer(request)
        assert answer not in seen
        seen.append(answer)


def test_a_salt_keeps_prompts_apart(qwen):
    harness = Harness(qwen)
    salts = ["a", "a", "b", ""]
    answers = [harness.answer(harness.request(range(40), cache_salt=salt)) for salt in salts]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 32, 0, 0]


def test_a_decode_keeps_moving_while_images_arrive(qwen, monkeypatch):
    harness = Harness(qwen)
    (decoding,) = harness.add(harness.request([1, 2, 3], max_tokens=100, ignore_eos=True))
    harness.step()
    encoded, tower = [], harness.model.tower
    monkeypatch.setattr(
        tower, "encode", lambda image, real=tower.encode: encoded.append(image) or real(image)
    )
    for step in range(1, 9):
        for width in (392, 420):
            harness.add(harness.request(user_turn(photo("cat", (width, 392 + step))), max_tokens=1))
        harness.step()
        assert harness.engine.scheduler.running[0].finisher.num_tokens == 1 + step
        assert len(encoded) == step
    harness.finish()
    assert len(decoding.ids) == 100


def test_prompts_that_part_at_a_page_edge(make):
    shared = list(range(60, 60 + 2 * PAGE_SIZE))
    requests = [make().request(shared + tail, ignore_eos=True) for tail in ([7], [8, 9, 10])]
    for first, second in (requests, requests[::-1]):
        harness = make()
        harness.answer(first)
        answer = harness.answer(second)
        assert answer.usage.cached_tokens == len(shared)
        assert_same_in_as_many_steps(answer, make().answer(second))


def test_a_growing_conversation_is_cached_as_well_with_speculation(qwen, drafters):
    def cached_tokens(harness):
        history, counts = list(range(60, 80)), []
        for _ in range(5):
            answer = harness.answer(harness.request(history, max_tokens=30, ignore_eos=True))
            counts.append(answer.usage.cached_tokens)
            history += [*answer.ids, 1, 2, 3]
        return counts

    plain = cached_tokens(Harness(qwen))
    assert plain == [0, 48, 80, 112, 144]
    assert cached_tokens(Harness(qwen, **drafters["tree"])) == plain


@pytest.mark.parametrize("how", ["hangs up", "has one token"])
def test_a_neighbour_leaves_from_every_place(make, how):
    alone = make()
    requests = [alone.request(user_turn(WIDE, "a" * i), ignore_eos=True) for i in range(1, 4)]
    expected = [alone.answer(request) for request in requests]
    neighbour = alone.request([9] * 20, max_tokens=50 if how == "hangs up" else 1, ignore_eos=True)
    for place in range(4):
        harness = make(max_num_seqs=4, enable_prefix_caching=False)
        answers = [harness.add(r) for r in [*requests[:place], neighbour, *requests[place:]]]
        late = harness.add(requests[0])  # takes over the neighbour's req_index
        for _ in range(3):
            harness.step()
        harness.abort(answers.pop(place))
        harness.finish()
        for (answer,), wanted in zip([*answers, late], [*expected, expected[0]], strict=True):
            assert_same_in_as_many_steps(answer, wanted)


def test_choices_share_one_prefill(qwen):
    harness = Harness(qwen)
    choices = harness.add(harness.request(range(40), n=4, temperature=1, seed=1))
    harness.finish()
    assert [choice.usage.cached_tokens for choice in choices] == [0, 32, 32, 32]
    assert len({choice.text for choice in choices}) == 4


def test_memory_levels_off_over_2000_distinct_images(qwen):
    harness, rng, held = Harness(qwen), np.random.default_rng(0), []
    for _ in range(20):
        images = rng.integers(0, 256, (100, 112, 112, 3), np.uint8)
        harness.run(*(harness.request(user_turn(Image.fromarray(i)), max_tokens=1) for i in images))
        held.append(sum(map(len, harness.engine.runner.image_embeddings.values())))
    assert held[0] < held[11] == held[-1] < 2000 * 16


def test_drafts_that_fill_the_budget_leave_room_for_a_newcomer(qwen, drafters):
    harness = Harness(qwen, **drafters["tree"], max_num_batched_tokens=64)
    for i in range(12):
        harness.add(harness.request([i, i], max_tokens=200, ignore_eos=True))
    for _ in range(3):
        harness.step()
    (newcomer,) = harness.add(harness.request([1, 2, 3], max_tokens=1))
    harness.step()
    assert newcomer.reason
