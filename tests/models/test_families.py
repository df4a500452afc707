"""What every family must show. Each row of support/families.py is run through all of it."""

import functools
import random

import pytest

from mmserve import LLM, SamplingParams
from support.checkpoints import FAMILIES, MTP_FAMILIES, VIDEO_FAMILIES, VISION_FAMILIES
from support.crowd import crowded_settings, each_alone, in_a_crowd, random_requests
from support.harness import CHAIN, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.media import encoded_video, pan
from support.reference import TOLERANCES, Reference, assert_matches

reference_for = functools.lru_cache(maxsize=1)(Reference)


def media(family):
    return {"with_images": family in VISION_FAMILIES, "with_videos": family in VIDEO_FAMILIES}


def conversation(family):
    if family not in VISION_FAMILIES:
        return [user_turn("tell me a story about a red cat and a blue dog " * 6)]
    return [
        user_turn(photo("cat", (200, 90)), "and this", photo("rocket", (70, 150)), "describe it"),
        {"role": "assistant", "content": "a cat"},
        user_turn(photo("coffee", (131, 97)), "tell me a story about this one"),
    ]


@pytest.mark.parametrize(
    ("published_layout", "dtype"), [(False, "float32"), (True, "float32"), (True, "auto")]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers(checkpoint, family, published_layout, dtype):
    harness = Harness(checkpoint(family, published_layout), dtype=dtype, max_num_batched_tokens=50)
    reference = reference_for(checkpoint(family))
    answer = assert_matches(harness, reference, conversation(family), 20, TOLERANCES[dtype])
    assert len(set(answer.ids)) > 3


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_videos_match_transformers(checkpoint, family):
    harness = Harness(checkpoint(family), dtype="float32", max_num_batched_tokens=50)
    reference = reference_for(checkpoint(family))
    # The second has a long, uneven step in time, and Qwen3-VL keeps an odd number of its frames.
    first, second = encoded_video(pan(40)), encoded_video(pan(25, (64, 112), "rocket"), fps=7)
    videos = [{"type": "video", "video": video} for video in (first, second)]
    # transformers cannot give SmolVLM2 videos and images at once.
    beside = [] if family == "smolvlm" else [photo("coffee", (131, 97))]
    messages = [
        user_turn(videos[0], "what moves"),
        {"role": "assistant", "content": "a cat"},
        user_turn("and in", *beside, videos[1], "\n here"),
    ]
    answer = assert_matches(harness, reference, messages, 12)
    assert len(set(answer.ids)) > 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_cache_stays_close(checkpoint, dtype):
    folder = checkpoint("qwen3")
    harness = Harness(folder, dtype=dtype)
    assert harness.engine.runner.caches.kv.keys.itemsize == 2
    assert_matches(harness, reference_for(folder), conversation("qwen3"), 8, tolerance=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_alone_and_in_a_crowd(checkpoint, family):
    rng, alone = random.Random(family), Harness(checkpoint(family))
    requests = random_requests(alone, rng, 14, **media(family))
    expected = each_alone(alone, requests)
    preemptions = cached_tokens = 0
    for settings in crowded_settings(rng, requests):
        crowd = Harness(checkpoint(family), **settings)
        assert in_a_crowd(crowd, requests, rng) == expected, settings
        preemptions += crowd.engine.stats.num_preemptions
        cached_tokens += crowd.engine.stats.cached_tokens
    assert preemptions and cached_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_and_graphs_change_no_bit(checkpoint, tmp_path, family):
    folder, rng = checkpoint(family), random.Random(family)
    plain, head = Harness(folder), write_random_head(folder, tmp_path, head_dim=16)
    requests = random_requests(plain, rng, 4, **media(family))
    # With only three tokens to choose from, many drafts are accepted.
    requests.append(plain.request([5, 6, 7], logit_bias=dict.fromkeys([5, 6, 7], 100)))
    expected, accepted = each_alone(plain, requests), 0
    graphs = {"loop": "graphs", "max_num_seqs": 2, "max_num_batched_tokens": 32}
    for options in {"draft": head, **TREE}, {"draft": "ngram", **CHAIN, **graphs}:
        crowd = Harness(folder, **options)
        assert in_a_crowd(crowd, requests, rng) == expected, options
        assert crowd.engine.stats.draft_tokens
        accepted += crowd.engine.stats.accepted_draft_tokens
    assert accepted


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_bits_of_one(checkpoint, two_ranks, tmp_path, family):
    folder, messages = checkpoint(family, published_layout=True), conversation(family)
    if family in VIDEO_FAMILIES:
        messages[-1]["content"].append({"type": "video", "video": pan(3, (60, 40))})
    head = "auto" if family in MTP_FAMILIES else write_random_head(folder, tmp_path, head_dim=16)
    alone = Harness(folder)
    # The second is a cache hit, and so hot that even a random head's drafts are accepted.
    requests = [alone.request(messages, max_tokens=12, temperature=t, seed=3) for t in (0.6, 8)]
    deltas, stats = two_ranks.run(alone, requests, draft=head, max_total_tokens=1024, **TREE)
    for request in requests:
        tokens = [t for delta in deltas if delta.request_id == request.id for t in delta.tokens]
        assert tokens == alone.answer(request).tokens
    assert stats.accepted_draft_tokens and stats.cached_tokens


def test_the_python_api_starts_its_own_ranks(checkpoint):
    folder = checkpoint("qwen3_5_moe", published_layout=True)
    messages, alone = conversation("qwen3_5_moe"), Harness(folder)
    sampling = {"temperature": 0.6, "seed": 3, "logprobs": True, "top_logprobs": 2}
    expected = alone.answer(alone.request(messages, max_tokens=12, **sampling))
    with LLM(folder, tp=2, max_total_tokens=1024, **TREE) as llm:
        (result,) = llm.chat(messages, SamplingParams(max_tokens=12, **sampling))
    assert result.outputs[0].tokens == expected.tokens
