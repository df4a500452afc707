"""Prompt logprobs under load, at the limits, and when things go wrong."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmserve.request import NAN_LOGITS
from mmserve.request_errors import RequestError
from mmserve.runner.scorer import BLOCK_ROWS, ScoredRows, score
from mmserve.sampling_params import SamplingParams
from support.adapters import write_adapter
from support.crowd import each_alone, in_a_crowd, random_requests
from support.harness import Harness
from support.images import photo, user_turn
from support.scoring import assert_scored_as_generated, scoring_request

PICTURED = [user_turn(photo("cat", (84, 56)), "tell me a story about this")]
ONLY_SCORE = {"max_tokens": 0, "prompt_logprobs": 2, "seed": 0}


def scored(request, top, **changes):
    return replace(request, params=replace(request.params, prompt_logprobs=top), **changes)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5"])
def test_a_crowd_changes_no_score_and_scoring_changes_no_answer(checkpoint, drafters, family):
    rng, alone = random.Random(family), Harness(checkpoint(family))
    plain = random_requests(alone, rng, 4, with_videos=True)
    requests = plain + [scored(request, top) for top, request in enumerate(plain)]
    requests += [scored(request, 3, max_tokens=0) for request in plain[:2]]
    expected = each_alone(alone, requests)
    for without, (first, *others) in zip(expected[:4], expected[4:8], strict=True):
        assert first.prompt_logprobs and without == [replace(first, prompt_logprobs=None), *others]

    head = drafters["tree"] if family == "qwen2_vl" else {"draft": "auto", "draft_tokens": 4}
    tight = max(len(r.prompt.token_ids) + r.max_tokens for r in requests) + 16
    for settings in (
        {"max_num_batched_tokens": 9, "loop": "overlap", **head},
        {"max_num_batched_tokens": 32, "loop": "graphs", "max_num_seqs": 3, **drafters["ngram"]},
        {"max_num_batched_tokens": 70, "enable_prefix_caching": False},
    ):
        crowd = Harness(checkpoint(family), max_total_tokens=tight, **settings)
        assert in_a_crowd(crowd, requests, rng) == expected, settings
        assert crowd.engine.stats.num_preemptions


@pytest.mark.parametrize("loop", ["plain", "overlap"])
@pytest.mark.parametrize("caching", [False, True])
def test_a_prompt_that_is_preempted_halfway_keeps_its_scores(qwen, loop, caching):
    options = {"max_total_tokens": 112, "max_num_batched_tokens": 12}
    harness = Harness(qwen, loop=loop, enable_prefix_caching=caching, **options)
    request = harness.request(range(90), n=2, **ONLY_SCORE)
    harness.add(harness.request([7] * 10, ignore_eos=True, seed=0))  # It soon needs a second page.
    answers = harness.add(request)
    while not harness.engine.stats.num_preemptions:
        harness.step()
    (group,) = {sequence.group for sequence in harness.engine.scheduler.waiting}
    assert 16 < group.next_row_to_score < 89
    harness.finish()
    assert answers == each_alone(Harness(qwen), [request])[0]


@pytest.mark.parametrize("drafter", ["chain", "ngram", "eagle1"])
def test_a_scored_prompt_fills_the_cache_and_drafts_as_any_other(qwen, drafters, drafter):
    harness = Harness(qwen, **drafters[drafter])
    request = harness.request(PICTURED, seed=0)
    cold = harness.answer(scored(request, 0))
    hit, warm = harness.answer(request), harness.answer(scored(request, 0))
    assert hit.usage.cached_tokens and not warm.usage.cached_tokens
    assert cold == warm and cold.tokens == hit.tokens
    assert cold.usage == warm.usage == replace(hit.usage, cached_tokens=0)
    assert cold.usage.encode_seconds and not warm.usage.encode_seconds
    scores = harness.answer(scoring_request(harness, PICTURED, hit)).prompt_logprobs
    assert_scored_as_generated(scores, hit)
    assert set(scores.ranks[-len(hit.ids) :]) == {1}  # It is greedy.


def test_an_adapter_scores_beside_the_base_model(qwen, tmp_path):
    harness = Harness(qwen, enable_lora=True).load_adapters(tuned=write_adapter(qwen, tmp_path))
    names = "tuned", ""
    answers = harness.run(*(harness.request(PICTURED, adapter=name, seed=0) for name in names))
    assert answers[0] != answers[1]
    pairs = zip(answers, names, strict=True)
    requests = [scoring_request(harness, PICTURED, answer, adapter=name) for answer, name in pairs]
    for result, answer in zip(harness.run(*requests), answers, strict=True):
        assert_scored_as_generated(result.prompt_logprobs, answer)


@pytest.mark.parametrize(("drafter", "loop"), [("none", "plain"), ("tree", "overlap")])
def test_without_an_answer_a_prompt_has_one_token_or_the_whole_context(
    qwen, drafters, drafter, loop
):
    harness = Harness(qwen, **drafters[drafter], loop=loop, max_model_len=64, max_total_tokens=64)
    for length in 1, 64:
        request = harness.request(range(length), n=3, **ONLY_SCORE)
        deltas = harness.engine.add(request)
        while not harness.engine.is_idle:
            deltas += harness.engine.step()
        endings = [(d.text, d.tokens, d.finish_reason, d.usage.completion_tokens) for d in deltas]
        assert endings == [("", [], "length", 0)] * 3
        assert [bool(delta.prompt_logprobs) for delta in deltas] == [True, False, False]
        assert deltas[0].prompt_logprobs.top_ids.shape == (length - 1, 2)
    assert (harness.engine.stats.prompt_tokens, harness.engine.stats.generation_tokens) == (65, 0)
    with pytest.raises(RequestError, match="is 64 tokens, but the prompt has 65"):
        harness.request(range(65), **ONLY_SCORE)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_no_answer_needs_scores(name):
    with pytest.raises(RequestError, match="at least 1, unless the prompt is scored") as error:
        SamplingParams(**{name: 0})
    assert error.value.param == name


def test_logits_come_in_blocks_however_long_and_many_the_prompts_are(qwen, monkeypatch):
    harness, sizes = Harness(qwen, max_num_batched_tokens=2048), []
    logits = harness.model.kernels.logits
    monkeypatch.setattr(
        harness.model.kernels, "logits", lambda x, matrix: sizes.append(len(x)) or logits(x, matrix)
    )
    prompts = [[i % 99 for i in range(1500)], *([i] * 50 for i in range(10))]
    answers = harness.run(*(harness.request(prompt, **ONLY_SCORE) for prompt in prompts))
    assert harness.engine.stats.num_steps == 1
    assert max(sizes) == BLOCK_ROWS and sum(sizes) == 2000
    arrays = vars(answers[0].prompt_logprobs).values()
    assert sum(array.nbytes for array in arrays) == 1499 * (8 + 8 * 2)


def test_nan_logits_within_a_prompt_abort_only_its_request(qwen, monkeypatch):
    harness = Harness(qwen, loop="overlap", max_num_batched_tokens=30)
    broken, sound = (
        harness.request([i] * 50, n=2, **ONLY_SCORE | {"max_tokens": 3}) for i in (5, 6)
    )
    logits, calls = harness.model.kernels.logits, iter(range(99))

    def first_has_a_nan(x, matrix):
        result = logits(x, matrix)
        if not next(calls):
            result[3, 9] = torch.nan
        return result

    monkeypatch.setattr(harness.model.kernels, "logits", first_has_a_nan)
    deltas = harness.engine.add(broken) + harness.engine.add(sound)
    while not harness.engine.is_idle:
        deltas += harness.engine.step()
    endings = [
        (d.problem, d.tokens, d.prompt_logprobs) for d in deltas if d.request_id == broken.id
    ]
    assert endings == [(NAN_LOGITS, [], None)] * 2
    assert [d.finish_reason for d in deltas if d.request_id == sound.id][-1] == "length"


def test_the_rows_of_a_step_that_ran_out_of_memory_are_scored_again(qwen, monkeypatch):
    harness = Harness(qwen, loop="overlap", max_num_batched_tokens=30)
    survivor, victim = (harness.request(range(i, i + 40), **ONLY_SCORE) for i in (1, 2))
    expected = Harness(qwen).answer(survivor)
    logits, calls = harness.model.kernels.logits, iter(range(99))

    def second_fails(x, matrix):
        if next(calls) == 1:  # That step has the survivor's last 10 tokens, and 20 of the victim's.
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits(x, matrix)

    monkeypatch.setattr(harness.model.kernels, "logits", second_fails)
    first, second = harness.run(survivor, victim)
    assert (first, second.reason, second.prompt_logprobs) == (expected, "abort", None)


def test_tied_tokens_are_ranked_by_id():
    logits = torch.tensor([[0.0, 2, 1, 2, 2]]).repeat(5, 1)
    sampler = SimpleNamespace(logprobs=lambda _, ids, top: (ids[:, None], ids[:, None]))
    scored_rows = ScoredRows(torch.arange(5), torch.arange(5), 0)
    ranks = score(SimpleNamespace(logits=torch.clone), sampler, logits, scored_rows).ranks
    assert ranks.tolist() == [5, 1, 4, 2, 3]


def test_a_cached_prompt_does_not_wait_for_the_same_one_to_be_scored(qwen):
    harness, prefix = Harness(qwen, max_num_batched_tokens=32), [5 + i % 90 for i in range(320)]
    harness.answer(harness.request([*prefix, 1], max_tokens=1, seed=0))
    prompt = prefix + [9] * 20
    scoring = harness.request(prompt, **ONLY_SCORE)
    plain = harness.request(prompt, max_tokens=1, seed=0)
    harness.engine.add(replace(scoring, id="scored", client_id="a"))
    harness.engine.step()
    harness.engine.add(replace(plain, id="plain", client_id="b"))
    assert [delta.request_id for delta in harness.engine.step()] == ["plain"]
