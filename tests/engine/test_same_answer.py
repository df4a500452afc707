"""Same request, same answer: to the bit, whatever else the engine is doing."""

import random

import pytest
import torch

from mmserve.vision.tower import Tower
from support.crowd import crowded_settings, each_alone, in_a_crowd, random_requests, steps
from support.harness import CHAIN, ONE_TILE, SMOLVLM, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn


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
    sampling = {"n": 5, "temperature": 1, "seed": 0}
    requests += [plain.request([5, 6, 7], logprobs=False, top_logprobs=0, **sampling)]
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
def test_smolvlm(tmp_path, monkeypatch):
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

    # The tower knows nothing of drafts, so the engines below share the picture's features.
    features = plain.engine.runner.image_embeddings[requests[0].prompt.images[0].digest]
    monkeypatch.setattr(Tower, "encode", lambda tower, span: features.clone())
    useless = write_random_head(plain.model.config.path, tmp_path)
    for draft, shape in [("auto", CHAIN), ("auto", TREE), ("ngram", CHAIN), (useless, CHAIN)]:
        drafting = Harness(SMOLVLM, draft, **shape)
        answers = drafting.run(*requests)
        assert answers == expected, (draft, shape)
        if draft == "auto":
            assert drafting.engine.info.draft == "eagle3"
            assert all(answer.usage.accepted_draft_tokens for answer in answers[:3])
        assert draft == useless or drafting.engine.stats.accepted_draft_tokens
