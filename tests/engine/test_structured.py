"""Grammars in the real engine: the masks, the ends, and the same bits under speculation."""

import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from mmserve.config import EngineOptions
from mmserve.grammar import matcher
from mmserve.grammar.constraint import constrain
from mmserve.inputs import PromptBuilder
from mmserve.request import Grammar
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams
from support.grammars import compiled_grammar
from support.harness import CHAIN, Harness
from support.heads import write_random_head
from support.images import photo, user_turn

HELLO = {"role": "user", "content": "hello"}
PETS = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"pet": {"enum": [" cat", " dog"]}, "name": {"maxLength": 5}},
        "required": ["pet", "name"],
    },
    "minItems": 2,
    "maxItems": 2,
}


def with_grammar(harness, asked, prompt=HELLO, **params):
    constraint = constrain(SamplingParams(structured_outputs=asked), None, EngineOptions(""))
    request = harness.request(prompt, **{"max_tokens": 250} | params)
    token_bytes = tuple(harness.prompts.token_bytes())
    return replace(request, grammar=compiled_grammar(token_bytes, constraint.source("never")))


def token_id(harness, text):
    (only,) = harness.prompts.text(text, add_special_tokens=False).token_ids
    return only


@pytest.fixture
def harness(qwen):
    return Harness(qwen)


def mixed_requests(harness):
    picture = user_turn("what is this", photo("cat", (84, 56)))
    lure = {"role": "user", "content": "ab1 abab ab2 " * 3}  # n-grams that the regex forbids
    return [
        with_grammar(harness, {"json": PETS}, picture),
        with_grammar(harness, {"json": PETS}, temperature=1, seed=1, n=3, frequency_penalty=0.3),
        with_grammar(harness, {"json_object": True}, temperature=0.7, seed=2, max_tokens=40),
        with_grammar(harness, {"regex": "(ab){9}"}, lure),
        with_grammar(harness, {"regex": "[ a-z]{60}"}, picture, ignore_eos=True),
        harness.request(picture),
    ]


@pytest.fixture(scope="module")
def alone(qwen):
    harness, answers = Harness(qwen), []
    for request in mixed_requests(harness):
        answers.append(harness.add(request))
        harness.finish()
    return answers


def test_answers_follow_their_grammars(alone):
    for answer in alone[0] + alone[1]:
        jsonschema.validate(json.loads(answer.text), PETS)
        assert answer.reason == "stop"
    assert len({answer.text for answer in alone[1]}) == 3
    assert alone[2][0].text.startswith("{")
    assert alone[3][0].text == "ab" * 9
    assert re.fullmatch("[ a-z]{60}", alone[4][0].text)


@pytest.mark.parametrize("pool", [4096, 320])
@pytest.mark.parametrize("drafter", ["none", "ngram", "head chain", "head tree"])
def test_same_bits_with_speculation_neighbours_and_preemption(qwen, alone, tmp_path, drafter, pool):
    options = {"none": {}, "ngram": {"draft": "ngram", **CHAIN}}.get(drafter)
    if options is None:
        wide = {"draft_steps": 2, "draft_topk": 16, "draft_tokens": 33}
        head = write_random_head(qwen, tmp_path)
        options = {"draft": head, **(wide if drafter == "head tree" else CHAIN)}
    harness = Harness(qwen, max_total_tokens=pool, **options)
    together = [harness.add(request) for request in mixed_requests(harness)]
    harness.finish()
    assert together == alone
    usages = [answer.usage for answers in together[:-1] for answer in answers]
    if drafter in ("ngram", "head tree"):
        assert sum(usage.accepted_draft_tokens for usage in usages) > 0
    assert (sum(usage.rejected_draft_tokens for usage in usages) > 0) == (drafter != "none")
    assert (harness.engine.stats.num_preemptions > 0) == (pool < 4096)


@pytest.mark.parametrize("loop", ["overlap", "graphs"])
def test_same_bits_when_the_host_is_a_step_ahead(qwen, alone, loop):
    harness = Harness(qwen, "ngram", **CHAIN, loop=loop, max_total_tokens=320, max_num_seqs=6)
    together = [harness.add(request) for request in mixed_requests(harness)]
    harness.finish()
    assert together == alone
    assert harness.engine.stats.num_preemptions and harness.engine.stats.accepted_draft_tokens


def test_logprobs_are_the_models_own(harness):
    free, forced = harness.run(harness.request(HELLO), with_grammar(harness, {"choice": ["Z"]}))
    assert forced.text == "Z" != free.text[0]
    assert forced.tokens[0].top_logprobs == free.tokens[0].top_logprobs
    assert forced.tokens[0].logprob < free.tokens[0].logprob


def test_whitespace_is_bounded_under_a_bias(harness):
    schema = {"properties": {"a": {"type": "null"}}, "required": ["a"]}
    bias = {token_id(harness, "\n"): 100}
    answer = harness.answer(with_grammar(harness, {"json": schema}, logit_bias=bias))
    assert json.loads(answer.text) == {"a": None}
    assert max(map(len, re.findall(r"\s+", answer.text))) == 16


def test_special_tokens_are_masked(harness):
    textless = [i for i, data in enumerate(harness.prompts.token_bytes()) if not data]
    assert token_id(harness, "<|image_pad|>") in textless
    bias = dict.fromkeys(textless, 100)
    answer = harness.answer(with_grammar(harness, {"json": {"type": "string"}}, logit_bias=bias))
    assert len(answer.ids) > 1
    assert not set(answer.ids) & set(textless)


@pytest.mark.parametrize("params", [{"min_tokens": 50}, {"ignore_eos": True}, {"max_tokens": 2}])
def test_a_finished_grammar_wins(harness, params):
    answer = harness.answer(with_grammar(harness, {"choice": ["XY"]}, **params))
    assert (answer.text, answer.reason, answer.usage.completion_tokens) == ("XY", "stop", 2)


def test_stop_ids_where_the_grammar_could_go_on(harness):
    eos, x, q = (token_id(harness, text) for text in ("<|im_end|>", "X", "Q"))

    def outcome(pattern="XX+", **params):
        request = with_grammar(harness, {"regex": pattern}, max_tokens=6, **params)
        return (answer := harness.answer(request)).text, answer.reason

    assert outcome(logit_bias={eos: 100}) == ("XX", "stop")
    assert outcome(logit_bias={eos: 100}, min_tokens=4) == ("XXXX", "stop")
    assert outcome(logit_bias={eos: 100}, ignore_eos=True) == ("X" * 6, "length")
    assert outcome(logit_bias={q: 100}, stop_token_ids=[q]) == ("XX", "stop")
    assert outcome(stop_token_ids=[x], min_tokens=3, logit_bias={x: 100}) == ("XXX", "stop")
    assert outcome("XYZ", stop="Y") == ("X", "stop")


def test_faulty_grammars_end_only_their_own_requests(harness, monkeypatch):
    healthy = [harness.request(HELLO), with_grammar(harness, {"json": PETS})]
    expected = harness.run(*healthy)
    dead_end = with_grammar(harness, {"grammar": 'root ::= "X" loop\nloop ::= loop'})
    empty = with_grammar(harness, {"grammar": "root ::= root"})
    unloadable = replace(dead_end, grammar=Grammar(b"key", b"damaged"))
    *faulty, plain, structured = harness.run(dead_end, empty, unloadable, *healthy)
    assert [plain, structured] == expected
    assert [answer.reason for answer in faulty] == ["length", "length", "abort"]

    def fail(*_):
        raise RuntimeError

    monkeypatch.setattr(matcher.xgrammar.GrammarMatcher, "fill_next_token_bitmask", fail)
    plain, structured = harness.run(*healthy)
    assert (plain, structured.reason) == (expected[0], "length")


def test_a_grammar_that_spends_its_time_is_cut_off(harness, monkeypatch):
    monkeypatch.setattr(matcher, "_INITIAL_SECONDS", -1)
    harness.engine.add(with_grammar(harness, {"regex": "X{9}"}))
    deltas = []
    while not harness.engine.is_idle:
        deltas += harness.engine.step()
    assert [delta.finish_reason for delta in deltas] == ["abort"]
    with pytest.raises(RequestError, match="too slow"):
        raise deltas[0].error


def test_the_choices_of_a_slow_grammar_take_turns_and_keep_their_answers(harness, monkeypatch):
    slow = with_grammar(harness, {"regex": "[a-z]{12}"}, n=8, temperature=1, seed=1)
    expected = harness.add(slow)
    harness.finish()
    calls = []
    monkeypatch.setattr(matcher.Matcher, "take_seconds", lambda _: calls.append(1) or 0.06)
    answers, counts = harness.add(slow), []
    while not harness.engine.is_idle:
        harness.step()
        counts.append(len(calls))
        calls.clear()
    assert answers == expected
    assert max(counts) == 4  # two that start, and two that go on


def test_steps_go_on_while_a_grammar_loads(harness, monkeypatch):
    release, load = threading.Event(), matcher.Vocabulary.load
    monkeypatch.setattr(matcher.Vocabulary, "load", lambda *a: release.wait() and load(*a))
    try:
        (waiting,) = harness.add(with_grammar(harness, {"choice": ["X"]}))
        leaving = harness.add(with_grammar(harness, {"choice": ["Y"]}, n=2))
        (plain,) = harness.add(harness.request(HELLO))
        while not plain.reason:
            harness.step()
        assert (waiting.reason, harness.engine.stats.num_waiting) == (None, 3)
        harness.abort(leaving)
    finally:
        release.set()
    harness.finish()
    assert [waiting.text, *(answer.reason for answer in leaving)] == ["X", "abort", "abort"]


def test_top_logprobs_cannot_pass_the_vocabulary(harness):
    with pytest.raises(RequestError, match="top_logprobs"):
        harness.request(HELLO, top_logprobs=10**6)


def test_a_token_that_the_mask_allows_by_mistake_is_drawn_again(qwen, monkeypatch):
    harness = Harness(qwen)
    pieces, closer = harness.prompts.token_bytes(), token_id(harness, " cat")
    pieces[closer] = b'a"'
    monkeypatch.setattr(PromptBuilder, "token_bytes", lambda _: pieces)
    harness, schema = Harness(qwen), {"minLength": 200, "maxLength": 300}
    answer = harness.answer(
        with_grammar(harness, {"json": schema}, logit_bias={closer: 100}, max_tokens=900)
    )
    assert len(json.loads(answer.text)) >= 200
    assert answer.ids[-1] == closer


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_grammar_changes_no_score_of_the_prompt(qwen, max_tokens):
    harness = Harness(qwen, loop="overlap")
    params = {"max_tokens": max_tokens, "prompt_logprobs": 2, "seed": 0}
    request = with_grammar(harness, {"json_object": True}, **params)
    masked, free = harness.run(request, replace(request, grammar=None))
    assert masked.prompt_logprobs and masked.prompt_logprobs == free.prompt_logprobs
    assert bool(masked.tokens) == bool(max_tokens)
