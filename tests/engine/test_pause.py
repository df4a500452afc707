"""What a pause lets finish, and what it holds."""

from dataclasses import replace

import pytest

from mmserve.config import EngineOptions
from mmserve.grammar.constraint import constrain
from mmserve.request import PAUSED
from mmserve.request_errors import EngineError
from mmserve.sampling_params import SamplingParams
from support.grammars import compiled_grammar
from support.harness import Answer, Harness

LONG = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 1}


def drain(harness):
    while not harness.engine.is_idle:
        harness.step()


def reasons(answers):
    return [answer.reason for answer in answers]


@pytest.mark.parametrize("loop", ["plain", "overlap"])
def test_started_requests_finish_and_the_others_wait(qwen, loop):
    harness = Harness(qwen, loop=loop, max_num_seqs=2, max_total_tokens=80)
    engine = harness.engine
    requests = [harness.request([5 + i] * 20, n=3, **LONG) for i in range(3)]
    expected = [harness.add(request) for request in requests]
    harness.finish()

    preemptions, first = engine.stats.num_preemptions, harness.add(requests[0])
    while engine.stats.num_preemptions == preemptions:
        harness.step()
    assert not first[2].tokens  # One choice runs, one is preempted, and one has yet to start.
    queued = harness.add(requests[1])
    assert engine.pause() == []
    late, gone = harness.add(requests[2]), harness.add(requests[2])
    drain(harness)
    assert first == expected[0]
    assert queued == late == [Answer()] * 3
    assert (engine.stats.num_running, engine.stats.num_waiting) == (0, 9)

    harness.abort(gone)
    assert reasons(gone) == ["abort"] * 3 and engine.is_idle and engine.stats.num_waiting == 6
    engine.resume()
    harness.finish()
    assert [queued, late] == expected[1:]


def test_the_prompts_of_one_request_finish_together(qwen):
    harness = Harness(qwen, max_num_seqs=1)
    requests = [replace(harness.request([5, i], max_tokens=2), id=str(i)) for i in range(3)]
    harness.answers = {request.id: [Answer()] for request in requests}
    harness.engine.add(*requests)
    harness.step()
    harness.engine.pause()
    harness.finish()
    assert all(answer.reason for (answer,) in harness.answers.values())


@pytest.mark.parametrize("loop", ["plain", "overlap"])
def test_an_abort_ends_only_the_started_ones(qwen, loop):
    harness = Harness(qwen, loop=loop, max_num_seqs=1)
    request = harness.request([5, 6], **LONG)
    expected = harness.answer(request)
    harness.add(harness.request([7, 8], n=3, **LONG))
    harness.step()
    queued = harness.add(request)
    deltas = harness.engine.pause(abort=True)
    assert harness.engine.is_idle and sum(delta.num_finished for delta in deltas) == 3
    assert {delta.problem for delta in deltas} == {PAUSED}
    assert isinstance(deltas[0].error, EngineError)
    harness.engine.resume()
    harness.finish()
    assert queued == [expected]


def test_a_request_whose_grammar_is_loading_is_held_too(qwen):
    harness = Harness(qwen)
    params = SamplingParams(structured_outputs={"choice": ["a cat"]})
    source = constrain(params, None, EngineOptions("")).source("never")
    grammar = compiled_grammar(tuple(harness.prompts.token_bytes()), source)
    running = harness.add(harness.request([5, 6], **LONG))
    harness.step()
    (held,) = harness.add(replace(harness.request([7, 8]), grammar=grammar))
    harness.engine.pause()
    drain(harness)
    assert reasons(running) == ["length"] and held == Answer()
    harness.engine.resume()
    harness.finish()
    assert (held.text, held.reason) == ("a cat", "stop")
