"""Same request, same answer: to the bit, whatever else the engine is doing."""

import random

import pytest
import torch

from support.checkpoints import VISION_FAMILIES
from support.harness import CHAIN, ONE_TILE, SMOLVLM, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.training import WORDS

SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.6},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.02},
    {"temperature": 0, "repetition_penalty": 1.2, "presence_penalty": 0.5, "min_tokens": 1},
    {"temperature": 0.6, "frequency_penalty": 0.4, "logit_bias": {70: 2}, "stop": ["a ", "is"]},
]


def random_requests(harness, rng, count, with_images=True):
    """Many share an opening or a picture, so that the caches have something to get wrong."""
    openings = [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(3)]
    sizes = [(rng.randint(30, 160), rng.randint(30, 160)) for _ in range(3)]
    pictures = [photo(name, size) for name in ("cat", "rocket") for size in sizes]
    requests = []
    for _ in range(count):
        parts = [rng.choice(openings), *rng.sample(pictures, rng.randint(0, 2) * with_images)]
        parts.append(" ".join(rng.choices(WORDS, k=rng.randint(1, 12))))
        params = {"seed": rng.randrange(99), "n": rng.choice([1, 1, 3]), **rng.choice(SAMPLING)}
        processor = (
            {"size": {"longest_edge": 128}} if harness.model.config.family == "idefics3" else None
        )
        requests.append(
            harness.request(user_turn(*parts), processor, max_tokens=rng.randint(1, 60), **params)
        )
    return requests


def each_alone(harness, requests):
    answers = []
    for request in requests:
        harness.engine.flush_cache()
        answers.append(harness.add(request))
        harness.finish()
    return answers


def in_a_crowd(harness, requests, rng):
    """The requests arrive at random, among copies that hang up and flushes of the caches."""
    answers, doomed = {}, []
    for index in rng.sample(range(len(requests)), len(requests)):
        answers[index] = harness.add(requests[index])
        if rng.random() < 0.4:
            doomed.append(harness.add(rng.choice(requests)))
        for _ in range(rng.randint(0, 3)):
            if not harness.engine.is_idle:
                harness.step()
        if doomed and rng.random() < 0.4:
            harness.abort(doomed.pop(rng.randrange(len(doomed))))
        if rng.random() < 0.05:
            harness.engine.flush_cache()
    harness.finish()
    return [answers[index] for index in range(len(requests))]


def crowded_settings(rng, requests):
    tight = max(len(r.prompt.token_ids) + r.max_tokens for r in requests) + 16
    yield {"max_total_tokens": tight, "max_num_batched_tokens": rng.randint(20, 70)}
    yield {"max_num_batched_tokens": rng.randint(1, 19), "max_num_seqs": rng.randint(2, 6)}
    yield {"max_total_tokens": tight + 64, "enable_prefix_caching": False, "loop": "overlap"}
    yield {"loop": "overlap"}


def steps(answers):
    return [[choice.usage.steps for choice in choices] for choices in answers]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "llama"])
def test_alone_and_in_a_crowd(checkpoint, family):
    rng, alone = random.Random(family), Harness(checkpoint(family))
    requests = random_requests(alone, rng, 14, with_images=family in VISION_FAMILIES)
    expected = each_alone(alone, requests)
    preemptions = cached_tokens = 0
    for settings in crowded_settings(rng, requests):
        crowd = Harness(checkpoint(family), **settings)
        assert in_a_crowd(crowd, requests, rng) == expected, settings
        preemptions += crowd.engine.stats.num_preemptions
        cached_tokens += crowd.engine.stats.cached_tokens
    assert preemptions and cached_tokens


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2_5_vl", {"quantization": "int8"}), ("idefics3", {"dtype": "float16"})],
    ids=["int8", "int16"],
)
def test_integer_products_alone_and_in_a_crowd(checkpoint, family, options):
    rng, alone = random.Random(family), Harness(checkpoint(family), **options)
    requests = random_requests(alone, rng, 10)
    expected = each_alone(alone, requests)
    for settings in crowded_settings(rng, requests):
        crowd = Harness(checkpoint(family), "ngram", **CHAIN, **options, **settings)
        assert in_a_crowd(crowd, requests, rng) == expected, settings


@pytest.mark.parametrize("drafter", ["chain", "tree", "measured", "ngram", "useless", "eagle1"])
def test_speculation_changes_only_the_steps(qwen, drafters, drafter):
    rng, plain, options = random.Random(drafter), Harness(qwen), drafters[drafter]
    requests = random_requests(plain, rng, 14)
    expected = each_alone(plain, requests)
    alone = Harness(qwen, **options)
    drafted = each_alone(alone, requests)
    assert drafted == expected
    assert alone.engine.stats.draft_tokens
    if drafter not in ("useless", "eagle1"):
        assert alone.engine.stats.accepted_draft_tokens

    preemptions = 0
    for settings in crowded_settings(rng, requests):
        crowd = Harness(qwen, **options, **settings)
        answers = in_a_crowd(crowd, requests, rng)
        assert answers == expected, settings
        if drafter != "measured":
            assert steps(answers) == steps(drafted), settings
        preemptions += crowd.engine.stats.num_preemptions
    assert preemptions


@pytest.mark.parametrize("drafter", ["none", "tree", "ngram"])
def test_graphs_padding_and_overlap_change_nothing(qwen, drafters, drafter):
    rng, plain = random.Random(drafter), Harness(qwen, **drafters[drafter])
    requests = random_requests(plain, rng, 8)
    requests += [plain.request([5, 6, 7], logprobs=False, top_logprobs=0, n=5, temperature=1)]
    expected = [plain.add(request) for request in requests]
    plain.finish()
    tight = max(len(r.prompt.token_ids) + r.max_tokens for r in requests) + 64
    # Five streams are padded to six.
    crowd = Harness(
        qwen, **drafters[drafter], loop="graphs", max_num_seqs=5, max_total_tokens=tight
    )
    answers = in_a_crowd(crowd, requests, rng)
    assert answers == expected
    assert steps(answers) == steps(expected)
    assert crowd.engine.stats.num_preemptions


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
@pytest.mark.parametrize("drafter", ["chain", "tree"])
def test_one_request_from_many_clients(qwen, drafters, drafter, temperature):
    rng, plain = random.Random(0), Harness(qwen)
    message = user_turn(photo("coffee", (120, 70)), "describe this picture")
    request = plain.request(
        message, temperature=temperature, seed=5, max_tokens=96, ignore_eos=True
    )
    expected, neighbours = plain.answer(request), random_requests(plain, rng, 6)
    counts = set()
    for clients in (1, 2, 16):
        crowd = Harness(qwen, **drafters[drafter])
        for (answer,) in in_a_crowd(crowd, [request] * clients + neighbours, rng)[:clients]:
            assert answer == expected
            counts.add(answer.usage.steps)
    assert len(counts) == 1
    assert counts.pop() < 96


def test_the_thread_count_changes_nothing(qwen):
    harness, threads = Harness(qwen), torch.get_num_threads()
    requests = random_requests(harness, random.Random(1), 6)
    try:
        torch.set_num_threads(1)
        expected = harness.run(*requests)
        torch.set_num_threads(3)
        assert Harness(qwen).run(*requests) == expected
    finally:
        torch.set_num_threads(threads)


@pytest.mark.real_weights
def test_smolvlm(tmp_path):
    plain = Harness(SMOLVLM)
    picture = user_turn(photo("coffee"), "Describe this image in detail.")
    text = user_turn("Repeat this three times: the quick brown fox jumps over the lazy dog.")
    requests = [
        plain.request(message, ONE_TILE, temperature=temperature, seed=7, max_tokens=32)
        for message in (picture, text)
        for temperature in (0, 0.6, 1)
    ]
    expected = [plain.answer(request) for request in requests]
    tight = Harness(SMOLVLM, max_total_tokens=160, max_num_batched_tokens=23)
    assert tight.run(*requests) == expected
    assert tight.engine.stats.num_preemptions

    useless = write_random_head(plain.model.config.path, tmp_path)
    for draft, shape in [("auto", CHAIN), ("auto", TREE), ("ngram", CHAIN), (useless, CHAIN)]:
        drafting = Harness(SMOLVLM, draft, **shape)
        answers = drafting.run(*requests)
        assert answers == expected, (draft, shape)
        if draft == "auto":
            assert drafting.engine.info.draft == "eagle3"
            assert all(answer.usage.accepted_draft_tokens for answer in answers[:3])
        assert draft == useless or drafting.engine.stats.accepted_draft_tokens
