"""A step that runs out of memory ends some request with an error, and spares the others."""

import random

import pytest
import torch

from mmserve.request_errors import EngineError
from support.harness import Harness
from support.images import photo, user_turn

PLAIN = {"logprobs": False, "top_logprobs": 0}


def run_short(monkeypatch, owner, name, when):
    """The method does its work and then fails, so that it leaves the most behind."""
    method = getattr(owner, name)

    def short(*arguments):
        result = method(*arguments)
        if when(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(owner, name, short)


def some_requests(harness):
    prompts = [user_turn(photo("cat", (84, 56)), "what is this"), user_turn("a story"), [5, 6, 7]]
    options = [{}, PLAIN, {"presence_penalty": 1, "temperature": 1, "seed": 1}, {"n": 2, **PLAIN}]
    return [harness.request(prompt, **params) for prompt in prompts for params in options]


@pytest.mark.parametrize("loop", ["plain", "overlap"])
@pytest.mark.parametrize("kernel", ["linear", "sample", "log_sum_exp"])
def test_the_others_keep_their_answers(qwen, drafters, monkeypatch, kernel, loop):
    harness = Harness(qwen, **drafters["tree"], loop=loop, max_num_batched_tokens=48)
    requests = some_requests(harness)
    expected = [harness.add(request) for request in requests]
    harness.finish()
    harness.engine.flush_cache()
    harness.engine.runner.caches.kv.keys.fill_(torch.nan)

    rng = random.Random(kernel)
    failures = {rng.randrange(60 if kernel == "linear" else 12) for _ in range(2)}
    calls = iter(range(10**9))
    run_short(monkeypatch, harness.model.kernels, kernel, lambda *_: next(calls) in failures)
    answers = [harness.add(request) for request in requests]
    harness.finish()
    survived = [got == wanted for got, wanted in zip(answers, expected, strict=True)]
    assert any(survived) and not all(survived)
    for choices, has_survived in zip(answers, survived, strict=True):
        assert has_survived or "abort" in {choice.reason for choice in choices}


def test_only_the_request_with_the_large_image_fails(qwen, monkeypatch):
    harness = Harness(qwen, loop="overlap")
    pictures = photo("cat", (56, 56)), photo("coffee", (280, 280))
    small, large = (harness.request(user_turn(picture, "what is this")) for picture in pictures)
    expected = harness.answer(small)
    harness.engine.flush_cache()
    run_short(
        monkeypatch, harness.model.tower, "encode", lambda *s: sum(i.num_tokens for i in s) > 50
    )
    first, second, third = harness.run(small, large, small)
    assert (first, second.reason, third) == (expected, "abort", expected)


def test_with_no_memory_at_all_every_request_gets_the_cause(qwen, monkeypatch):
    harness = Harness(qwen, loop="overlap")
    requests, deltas = some_requests(harness), []
    for request in requests:
        harness.engine.add(request)
    for _ in range(3):
        harness.engine.step()
    run_short(monkeypatch, harness.model.kernels, "run_layers", lambda *_: True)
    for _ in range(2 * len(requests)):
        deltas += harness.engine.step()
    assert harness.engine.is_idle
    errors = {delta.request_id: delta.error for delta in deltas if delta.finish_reason}
    assert len(errors) == len(requests)
    assert all(type(e) is EngineError and "out of memory" in str(e) for e in errors.values())
