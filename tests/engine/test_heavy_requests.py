"""One request against the others, through the whole engine. Objects and steps are counted."""

import gc
import pickle

import pytest

from mmserve.engine.messages import Submit
from mmserve.engine.validation import make_requests
from mmserve.finish import StopCriteria
from mmserve.request import NAN_LOGITS, Prompt
from mmserve.request_errors import EngineError
from mmserve.sampling_params import SamplingParams
from mmserve.scheduler.sequence import Sequence
from support.edits import with_edited_tensor, with_generation_config
from support.harness import TREE, Harness
from support.images import photo, user_turn

SMALL = user_turn(photo("coffee", (56, 56)), "hi")
BULKY = {
    "n": 128,
    "stop": [chr(0x1F600 + number) * 1024 for number in range(64)],
    "stop_token_ids": [5, 6] * 15_000,
    "logit_bias": dict.fromkeys(range(200), 0.5),
    "min_tokens": 100,
    "max_tokens": 100,
}


def num_alive(kind):
    gc.collect()
    return sum(type(item) is kind for item in gc.get_objects())


def bulky_requests(harness, num_prompts=256):
    prompts = [Prompt([number % 100, 1, 2]) for number in range(num_prompts)]
    model, info = harness.model.config, harness.engine.info
    return make_requests(prompts, SamplingParams(**BULKY), model, info, "salt" * 5_000_000)


def test_a_request_exists_once_and_its_choices_only_while_they_run(qwen):
    harness = Harness(qwen, max_num_seqs=16)
    engine, requests = harness.engine, bulky_requests(harness)
    assert len({request.params.seed for request in requests}) == 256
    message = pickle.dumps(Submit(tuple(requests)))
    assert len(message) < 64 * 4096 + 256 * 1000

    before = {kind: num_alive(kind) for kind in (Sequence, StopCriteria)}
    engine.add(*pickle.loads(message).requests)
    for _ in range(3):
        engine.step()
    assert (engine.stats.num_running, engine.stats.num_waiting) == (16, 256 * 128 - 16)
    assert num_alive(Sequence) - before[Sequence] == 256 + 16
    assert num_alive(StopCriteria) - before[StopCriteria] == 1

    deltas = [delta for request in requests for delta in engine.abort(request.id)]
    assert sum(delta.num_finished for delta in deltas) == 256 * 128
    assert len(deltas) <= 16 + 2 * 256
    assert engine.is_idle and engine.stats.num_waiting == 0
    assert num_alive(Sequence) == before[Sequence]


@pytest.mark.parametrize(("drafter", "loop"), [("none", "plain"), ("tree", "overlap")])
def test_choices_that_give_way_to_newcomers_keep_their_answers(qwen, drafters, drafter, loop):
    alone = Harness(qwen)
    heavy = alone.request(range(20), n=12, temperature=1, seed=1, max_tokens=40, ignore_eos=True)
    small = alone.request(SMALL, max_tokens=1)
    expected, (expected_small,) = alone.add(heavy), alone.add(small)
    alone.finish()

    harness = Harness(qwen, **drafters[drafter], loop=loop, max_num_seqs=4)
    answers = harness.add(heavy)
    for _ in range(3):
        for _ in range(3):
            harness.step()
        (answer,) = harness.add(small)
        for _ in range(2):
            harness.step()
        assert answer == expected_small
    harness.finish()
    assert answers == expected
    assert harness.engine.stats.num_preemptions >= 3


def test_decodes_and_newcomers_go_on_while_a_large_image_is_encoded(qwen):
    reported = []
    harness = Harness(qwen, on_encode=reported.append)
    large = harness.request(user_turn(photo("cat", (840, 700)), "what is it"), max_tokens=4)
    (image,) = large.prompt.images
    (decoding,) = harness.add(harness.request([1, 2, 3], max_tokens=100, ignore_eos=True))
    harness.step()
    embeddings = harness.engine.runner.image_embeddings
    (answer,) = harness.add(large)
    for step in range(1, 4):
        harness.step()
        assert len(decoding.ids) == 1 + step and list(embeddings.unfinished) == [image.digest]
    assert [(stats.num_running, stats.num_waiting) for stats in reported] == [(2, 0)]
    (small,) = harness.add(harness.request(SMALL, max_tokens=1))
    harness.step()
    assert small.reason and embeddings.unfinished
    harness.finish()
    assert answer.reason == "length"
    assert embeddings[image.digest].equal(harness.model.tower.encode(image))


def test_a_hang_up_frees_a_half_encoded_image(qwen):
    harness = Harness(qwen)
    answers = harness.add(harness.request(user_turn(photo("cat", (840, 700))), n=2))
    harness.step()
    assert harness.engine.runner.image_embeddings.unfinished
    harness.abort(answers)
    assert harness.engine.is_idle and not harness.engine.runner.image_embeddings.unfinished


@pytest.mark.parametrize("options", [{}, {"draft": "ngram", "loop": "graphs", **TREE}])
def test_nan_logits_are_an_error_for_their_request_alone(qwen, tmp_path, caplog, options):
    name = "visual.merger.mlp.2.bias"
    broken = with_edited_tensor(qwen, tmp_path, name, lambda bias: bias.fill_(float("nan")))
    harness, sound = Harness(broken, **options), Harness(qwen)
    text = harness.request([1, 2, 3], ignore_eos=True)
    (answer,) = harness.add(text)
    harness.engine.add(picture := harness.request(SMALL))
    errors = []
    while not harness.engine.is_idle:
        deltas = harness.engine.step()
        errors += [delta for delta in deltas if delta.request_id == picture.id]
        harness._take([delta for delta in deltas if delta.request_id != picture.id])
    assert [(delta.finish_reason, delta.tokens, delta.problem) for delta in errors] == [
        ("abort", [], NAN_LOGITS)
    ]
    assert isinstance(errors[0].error, EngineError)
    assert caplog.text.count("NaN") == 1
    assert answer == sound.answer(text)


def test_the_models_repetition_penalty_holds_unless_the_request_sets_one(qwen, tmp_path):
    harness = Harness(with_generation_config(qwen, tmp_path, repetition_penalty=1.5))
    plain = Harness(qwen)

    def answer(harness, **params):
        return harness.answer(harness.request([1, 2, 3], max_tokens=60, ignore_eos=True, **params))

    assert answer(harness) == answer(plain, repetition_penalty=1.5) != answer(plain)
    assert answer(harness, repetition_penalty=1.0) == answer(plain)
    unset = harness.request([1], temperature=None, repetition_penalty=1.2)
    assert unset.params.repetition_penalty == 1.2


@pytest.mark.parametrize(("logprobs", "count"), [(2, 2), (1, 1), (0, 0), (True, 0), (False, None)])
def test_a_number_of_logprobs_asks_for_that_many_alternatives(qwen, logprobs, count):
    harness = Harness(qwen)
    request = harness.request([1, 2], max_tokens=1, logprobs=logprobs, top_logprobs=0)
    (token,) = harness.answer(request).tokens
    assert (None if token.logprob is None else len(token.top_logprobs)) == count
