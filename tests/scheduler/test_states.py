"""Where a hybrid model's snapshots are taken, and when they go. The fake runner checks each."""

from dataclasses import replace

import pytest

from mmserve.scheduler import states
from mmserve.scheduler.batch import SpecBudget
from mmserve.scheduler.states import StateLimits
from support.fake_engine import PLAIN, ROOMY, FakeEngine, prompt_of

END_OF_TURN = 9
WITH_HEAD = SpecBudget(4, 3, 4, needs_hidden_states=True)
SPECS = pytest.mark.parametrize("spec", [PLAIN, WITH_HEAD], ids=["plain", "head"])


def hybrid(num_slots=40, spec=PLAIN, overlap=False):
    limits = StateLimits(num_slots, frozenset([END_OF_TURN]), spec.needs_hidden_states)
    return FakeEngine(replace(ROOMY, states=limits), overlap=overlap)


def cached_tokens(engine, token_ids, spec=PLAIN, max_tokens=1):
    sequence = engine.add(prompt_of(list(token_ids)), max_tokens)
    engine.finish(spec)
    return sequence.num_cached_tokens


@SPECS
@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (80, 64), (81, 80)])
def test_choices_share_one_prefill(spec, length, cached):
    engine = hybrid(spec=spec)
    sequences = [engine.add(prompt_of([0] * length), 3) for _ in range(3)]
    engine.finish(spec)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, cached, cached]


@SPECS
def test_a_next_turn_hits_the_page_before_the_generation_prompt(spec):
    engine, question = hybrid(spec=spec), [3] * 5 + [END_OF_TURN] + [4] * 55 + [END_OF_TURN]
    cached_tokens(engine, question + [5] * 7, spec)  # its last full page ends among the fives
    assert cached_tokens(engine, question + [6] * 30, spec) == 48


@SPECS
def test_prompts_that_share_an_opening_compute_it_twice_and_no_more(spec):
    engine = hybrid(spec=spec)
    sequences = [engine.add(prompt_of([3] * 100, [4 + i] * 40)) for i in range(4)]
    engine.finish(spec)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 0, 96, 96]


def test_a_long_prompt_has_snapshots_at_intervals(monkeypatch):
    monkeypatch.setattr(states, "PROMPT_INTERVAL", 4)
    engine = hybrid()
    cached_tokens(engine, [3] * 300)
    assert cached_tokens(engine, [3] * 250 + [4] * 50) == 192


@SPECS
@pytest.mark.parametrize("overlap", [False, True])
def test_an_answer_keeps_its_latest_snapshot(spec, overlap):
    engine = hybrid(spec=spec, overlap=overlap)
    first = engine.add(prompt_of([3] * 20), max_tokens=200)
    engine.finish(spec)
    assert cached_tokens(engine, [*first.token_ids, 4], spec) == 192
    assert cached_tokens(engine, [*first.token_ids[:180], 4], spec) == 16


def test_the_least_recently_used_snapshot_is_evicted():
    engine = hybrid(num_slots=4)  # one for whichever runs, and three snapshots
    hits = [cached_tokens(engine, [token] * 20) for token in (3, 4, 5, 3, 6, 3, 5, 4)]
    assert hits == [0, 0, 0, 16, 0, 16, 16, 0]


def test_a_full_engine_keeps_a_quarter_of_its_states_for_the_cache():
    engine, most = hybrid(num_slots=8), 0
    sequences = [
        engine.add(prompt_of([3] * 100, [END_OF_TURN], [10 + i] * 20, [END_OF_TURN, 5]), 40)
        for i in range(30)
    ]
    while engine.open:
        engine.step()
        most = max(most, len(engine.scheduler.running))
    assert most == 6
    assert [sequence.num_cached_tokens for sequence in sequences[2:]] == [96] * 28


def test_one_long_prompt_does_not_push_out_the_chats(monkeypatch):
    monkeypatch.setattr(states, "PROMPT_INTERVAL", 2)
    engine, chats = hybrid(num_slots=12), [[10 + i] * 40 + [END_OF_TURN] for i in range(6)]
    for prompt in [*chats, [3] * 1000]:
        cached_tokens(engine, [*prompt, 5])
    assert [cached_tokens(engine, [*chat, 6]) for chat in chats] == [32] * 6


def test_chats_keep_their_latest_snapshots_before_their_answers_and_earlier_turns():
    engine, chats = hybrid(num_slots=10), [[] for _ in range(5)]
    for _ in range(4):
        for i, chat in enumerate(chats):
            expected = len(chat) // 16 * 16
            chat += [10 + i] * 69 + [END_OF_TURN]
            assert cached_tokens(engine, [*chat, 5, 5], max_tokens=70) == expected


def test_a_flush_drops_the_snapshots():
    engine = hybrid()
    first = engine.add(prompt_of([3] * 20))
    engine.finish()
    assert first.page_key(0) in engine.scheduler.states.pool
    engine.flush()
    assert first.page_key(0) not in engine.scheduler.states.pool
