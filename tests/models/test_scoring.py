"""In every family, scoring an answer gives the bits that generating it gave."""

import pytest
import torch

from support.checkpoints import FAMILIES, MTP_FAMILIES, VIDEO_FAMILIES, VISION_FAMILIES
from support.families import ROWS
from support.harness import TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.media import pan
from support.reference import TOLERANCE, Reference
from support.scoring import assert_scored_as_generated, scoring_request

# It is so hot that even a random head's drafts are accepted, and most tokens are not the likeliest.
HOT = {"temperature": 8, "seed": 3, "max_tokens": 20, "ignore_eos": True, "top_logprobs": 4}


def question(family, with_video=True):
    parts = ["tell me a story about a red cat and a blue dog " * 2]
    if family in VISION_FAMILIES:
        parts.append(photo("cat", (120, 70)))
    if family in VIDEO_FAMILIES and with_video:
        parts.append({"type": "video", "video": pan(5, (60, 40)), "fps": 0.25})
    return [user_turn(*parts)], ROWS[family].small_images


def head_for(family, folder, tmp_path):
    return "auto" if family in MTP_FAMILIES else write_random_head(folder, tmp_path, head_dim=16)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_drafts_from_the_cache_and_in_chunks(checkpoint, tmp_path, family):
    folder, (messages, processor) = checkpoint(family, published_layout=True), question(family)
    head = head_for(family, folder, tmp_path)
    drafting = Harness(folder, head, **TREE, max_num_batched_tokens=23)
    request = drafting.request(messages, processor, **HOT)
    drafting.answer(request)
    answer = drafting.answer(request)
    assert answer.usage.cached_tokens and answer.usage.accepted_draft_tokens

    scoring = scoring_request(drafting, messages, answer, processor)
    warm = drafting.answer(scoring)
    assert len(warm.prompt_logprobs.ranks) == len(scoring.prompt.token_ids) - 1
    assert_scored_as_generated(warm.prompt_logprobs, answer)
    assert Harness(folder).answer(scoring) == warm


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_on_two_ranks(checkpoint, two_ranks, tmp_path, family):
    folder, (messages, processor) = checkpoint(family, published_layout=True), question(family)
    alone = Harness(folder)
    request = alone.request(messages, processor, **HOT)
    answer = alone.answer(request)
    scoring = scoring_request(alone, messages, answer, processor, max_tokens=2, n=2)
    options = {"draft": head_for(family, folder, tmp_path), "max_total_tokens": 1024, **TREE}
    deltas, _ = two_ranks.run(alone, [request, scoring], max_num_batched_tokens=50, **options)
    assert [t for d in deltas if d.request_id == request.id for t in d.tokens] == answer.tokens
    first, *others = (delta.prompt_logprobs for delta in deltas if delta.request_id == scoring.id)
    assert_scored_as_generated(first, answer)
    assert first == alone.answer(scoring).prompt_logprobs and others and not any(others)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5"])
def test_every_position_matches_transformers(checkpoint, family):
    folder, (messages, _) = checkpoint(family), question(family, with_video=False)
    harness, reference = Harness(folder, dtype="float32"), Reference(folder)
    request = harness.request(messages, max_tokens=0, prompt_logprobs=3, seed=0)
    scores, inputs = harness.answer(request).prompt_logprobs, reference.inputs(messages)
    with torch.no_grad():
        expected = reference.model(**inputs).logits[0, :-1].log_softmax(-1)
    own = expected.gather(1, inputs["input_ids"][0, 1:, None])
    assert scores.logprobs == pytest.approx(own[:, 0].numpy(), abs=TOLERANCE)
    assert scores.top_logprobs == pytest.approx(expected.topk(3).values.numpy(), abs=TOLERANCE)
    of_top_ids = expected.gather(1, torch.from_numpy(scores.top_ids).long())
    assert scores.top_logprobs == pytest.approx(of_top_ids.numpy(), abs=TOLERANCE)
    # Tokens within the tolerance of each other may swap places.
    best, worst = (1 + (expected > own + gap).sum(1).numpy() for gap in (TOLERANCE, -TOLERANCE))
    assert ((best <= scores.ranks) & (scores.ranks < worst)).all()
    assert (best + 1 == worst).sum() > 10
