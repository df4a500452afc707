"""How answers end, through the whole engine, with and without speculation."""

import json
import shutil

import pytest

from mmserve.request_errors import RequestError
from support.harness import Harness
from support.images import photo, user_turn

PICTURE = user_turn(photo("cat", (140, 84)), "describe this picture")


@pytest.fixture(params=["none plain", "tree plain", "tree overlap"])
def make(request, qwen, drafters):
    drafter, loop = request.param.split()
    return lambda **options: Harness(qwen, **drafters[drafter], loop=loop, **options)


@pytest.fixture(scope="module")
def full(qwen):
    """A long greedy answer to PICTURE."""
    harness = Harness(qwen)
    return harness.answer(harness.request(PICTURE, max_tokens=60, ignore_eos=True))


def late_new_token(answer):
    """The place of a token that comes late in the answer, and for the first time."""
    return max(i for i, token_id in enumerate(answer.ids[:40]) if token_id not in answer.ids[:i])


def test_the_smaller_of_the_two_limits_holds(make):
    harness = make()
    limits = [(5, None), (None, 6), (9, 7), (8, 12)]
    requests = [
        harness.request(PICTURE, max_tokens=old, max_completion_tokens=new, ignore_eos=True)
        for old, new in limits
    ]
    assert [len(answer.ids) for answer in harness.run(*requests)] == [5, 6, 7, 8]


def test_a_limit_swept_past_the_natural_end(qwen, drafters, full):
    end = late_new_token(full) + 1
    plain, drafting = Harness(qwen), Harness(qwen, **drafters["tree"])
    requests = [
        plain.request(
            PICTURE, max_tokens=limit, ignore_eos=True, stop_token_ids=[full.ids[end - 1]]
        )
        for limit in range(1, end + 4)
    ]
    answers = drafting.run(*requests)
    assert answers == plain.run(*requests)
    assert drafting.engine.stats.accepted_draft_tokens
    for limit, answer in enumerate(answers, 1):
        assert answer.ids == full.ids[: min(limit, end)]
        assert answer.usage.completion_tokens == len(answer.ids)
        assert answer.reason == ("length" if limit < end else "stop")


def test_stop_strings_anywhere_in_the_text(make, full):
    harness = make()
    stops = {full.text[i : i + 4] for i in range(len(full.text) - 4)}
    stops = sorted(stop for stop in stops if "\ufffd" not in stop)
    assert len(stops) > 5
    requests = [harness.request(PICTURE, max_tokens=60, ignore_eos=True, stop=s) for s in stops]
    for stop, answer in zip(stops, harness.run(*requests), strict=True):
        assert answer.reason == "stop"
        # A random model writes broken characters too, and an answer never ends on half of one.
        assert answer.text.rstrip("\ufffd") == full.text.partition(stop)[0].rstrip("\ufffd")
        # It ends with the very token that completes the stop string.
        data = [token.data for token in full.tokens[: answer.usage.completion_tokens]]
        assert stop.encode() in b"".join(data) and stop.encode() not in b"".join(data[:-1])
        assert len(answer.tokens) == len(data)


def test_a_near_miss_at_the_end_is_flushed(make):
    harness = make()
    a = harness.prompts.text("a").token_ids[0]
    answer = harness.answer(
        harness.request(PICTURE, max_tokens=5, stop="aaab", logit_bias={a: 100})
    )
    assert (answer.text, answer.reason) == ("aaaaa", "length")


def test_min_tokens_holds_against_eos_and_stop_strings(make):
    harness = make()
    eos, a = min(harness.model.config.eos_token_ids), harness.prompts.text("a").token_ids[0]
    early_eos, early_stop = harness.run(
        harness.request(PICTURE, min_tokens=7, logit_bias={eos: 100, a: 50}),
        harness.request(PICTURE, min_tokens=7, logit_bias={a: 100}, stop="a"),
    )
    assert (early_eos.text, early_eos.ids, early_eos.reason) == ("a" * 7, [a] * 7 + [eos], "stop")
    assert (early_stop.text, early_stop.reason) == ("a" * 7, "stop")


@pytest.mark.parametrize("bound", ["max_model_len", "max_total_tokens"])
def test_the_edge_of_the_context_and_of_the_pool(make, bound):
    harness = make(**{bound: 96})
    room = 96 - len(harness.request(PICTURE).prompt.token_ids)
    for limit, count in [(room - 1, room - 1), (room, room), (None, room)]:
        answer = harness.answer(harness.request(PICTURE, max_tokens=limit, ignore_eos=True))
        assert (len(answer.ids), answer.reason) == (count, "length")
    with pytest.raises(RequestError, match=r"is 96 tokens.* make 97"):
        harness.request(PICTURE, max_tokens=room + 1)
    with pytest.raises(RequestError, match="no room"):
        harness.request([5] * 96, max_tokens=None)


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json"])
def test_an_end_of_turn_named_in_one_file_only(qwen, tmp_path, file):
    folder = shutil.copytree(qwen, tmp_path / "model")
    name = "<|vision_end|>"
    (token_id,) = Harness(qwen).prompts.text(name).token_ids
    change = {"eos_token_id": token_id} if file.startswith("generation") else {"eos_token": name}
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    before, after = (
        harness.answer(harness.request(PICTURE, logit_bias={token_id: 100}))
        for harness in (Harness(qwen), Harness(folder))
    )
    assert before.reason == "length"
    assert (after.text, after.ids, after.reason) == ("", [token_id], "stop")


@pytest.mark.parametrize("steps_before", [0, 1, 2, 3, 12])
def test_a_hang_up_at_any_stage_frees_everything(make, full, steps_before):
    harness = make(max_num_batched_tokens=16)
    request = harness.request(PICTURE, max_tokens=60, ignore_eos=True)
    leaving = harness.add(request)
    for _ in range(steps_before):
        harness.step()
    harness.abort(leaving)
    assert leaving[0].reason == "abort"
    assert leaving[0].ids == full.ids[: len(leaving[0].ids)]
    assert harness.engine.is_idle and harness.engine.stats.kv_cache_usage == 0
    assert harness.answer(request) == full


def test_characters_split_across_tokens_come_out_whole(make):
    harness = make()
    lead, trail = harness.prompts.text("é").token_ids
    requests = [
        harness.request(
            PICTURE,
            temperature=50,
            top_k=2,
            seed=seed,
            max_tokens=3,
            logit_bias={lead: 100, trail: 100},
        )
        for seed in range(40)
    ]
    cut_short = [answer for answer in harness.run(*requests) if answer.ids == [lead, trail, lead]]
    assert cut_short
    for answer in cut_short:
        assert answer.text == "é"
        assert b"".join(token.data for token in answer.tokens) == "é".encode()


def test_bytes_that_never_make_a_character_still_stream(make):
    harness = make()
    lead = harness.prompts.text("é").token_ids[0]
    (answer,) = harness.add(harness.request(PICTURE, max_tokens=200, logit_bias={lead: 100}))
    for _ in range(10 + harness.engine.overlap):  # which reads each step one call later
        harness.step()
    assert len(answer.tokens) >= 9
