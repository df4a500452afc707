"""The finish criteria, against an oracle that sees the whole answer at once."""

import codecs
import itertools
from bisect import bisect_right

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmserve import finish
from mmserve.finish import Finisher, StopCriteria, token_limit
from mmserve.request import Token
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams

EOS, OTHER_EOS = 0, 1
# Few letters, so that stop strings overlap and nearly match; é is C3 A9, and 😀 F0 9F 98 80.
PIECES = [b"", b"<end>", b"", b"a", b"b", b"ab", b"ba", b"aab", b"\xc3\xa9", b"\xc3", b"\xa9"]
PIECES += [b"a\xc3", b"\xa9b", b"\xf0\x9f", b"\x98", b"\x80", b"\x98\x80\xc3", b"\xff"]
SPECIAL = {EOS: b"<eos>", 2: b"ba"}  # the names of the tokens that have no bytes
repeatable = settings(max_examples=400, derandomize=True, database=None, deadline=None)


def finisher_for(pieces=PIECES, max_tokens=1000, **params):
    special = SPECIAL if pieces is PIECES else {}
    stops = StopCriteria(SamplingParams(**params), {EOS, OTHER_EOS}, pieces, special)
    return Finisher(stops, max_tokens)


def stream(pieces, **params):
    """The text released after each piece, and the finisher."""
    finisher, texts = finisher_for([b"", b"", *pieces], **params), []
    for token_id in range(2, len(pieces) + 2):
        finisher.feed(Token(token_id))
        texts.append(finisher.take()[0])
    return texts, finisher


def decode(data):
    """Without a last character that is cut short."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


def oracle(token_ids, max_tokens, min_tokens, stop, stop_token_ids, ignore_eos, **shown):
    skips, shows_stop = shown["skip_special_tokens"], shown["include_stop_str_in_output"]
    data, stop = b"", [string.encode() for string in stop]
    for count, token_id in enumerate(token_ids, 1):
        is_named = skips and SPECIAL.get(token_id) in stop
        new = (
            PIECES[token_id] if skips and not is_named else SPECIAL.get(token_id, PIECES[token_id])
        )
        is_stop_id = token_id in stop_token_ids or (token_id in (EOS, OTHER_EOS) and not ignore_eos)
        if (is_stop_id or is_named) and count > min_tokens:
            return decode(data + new * shows_stop), count, "stop"
        old, data = len(data), data + new
        for start in range(len(data) if count > min_tokens else 0):
            ends = [start + len(s) for s in stop if data.startswith(s, start)]
            if ends := [end for end in ends if end > old]:
                return decode(data[: min(ends) if shows_stop else start]), count, "stop"
        if count == max_tokens:
            return decode(data), count, "length"
    return decode(data), len(token_ids), "abort"


criteria = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(1, 30),
        "min_tokens": st.just(0) | st.integers(0, 8),
        "stop": st.lists(st.text("abé", min_size=1, max_size=4) | st.just("😀"), max_size=3),
        "stop_token_ids": st.lists(st.integers(2, len(PIECES) - 1), max_size=1),
        "ignore_eos": st.booleans(),
        "skip_special_tokens": st.booleans(),
        "include_stop_str_in_output": st.booleans(),
    }
)
tokens = st.integers(2, 8) | st.integers(2, len(PIECES) - 1) | st.integers(0, 8)


@repeatable
@given(st.lists(st.lists(tokens, min_size=1, max_size=5), min_size=2, max_size=8), criteria)
def test_no_grouping_of_tokens_changes_the_answer(groups, params):
    token_ids = [token_id for group in groups for token_id in group]
    text, count, reason = oracle(token_ids, **params)
    finisher, streamed, released = finisher_for(**params), "", []
    for group in [*groups, None]:
        for token_id in group or ():
            finisher.feed(Token(token_id, logprob=-token_id))
        if not group:
            finisher.abort()
        piece, new = finisher.take()
        streamed, released = streamed + piece, released + new
        # Exactly the characters that the released tokens have completed.
        data = b"".join(token.data for token in released)
        assert streamed == codecs.utf_8_decode(data, "replace", bool(finisher.reason))[0]
        assert text.startswith(streamed)
    assert (streamed, finisher.num_tokens, finisher.reason) == (text, count, reason)
    assert [(token.id, token.logprob) for token in released] == [(i, -i) for i in token_ids[:count]]
    assert finisher.remaining == params["max_tokens"] - count >= 0


@repeatable
@given(st.text("ab", min_size=1, max_size=20), st.lists(st.text("ab", min_size=2), max_size=3))
def test_exactly_what_could_become_a_stop_string_is_held(text, stop):
    texts, finisher = stream([letter.encode() for letter in text], stop=stop)
    for end in range(1, finisher.num_tokens + (not finisher.reason)):
        starts = [i for i in range(end) if any(s.startswith(text[i:end]) for s in stop)]
        assert "".join(texts[:end]) == text[: min(starts, default=end)]


@repeatable
@given(st.text("aé龘😀", min_size=1), st.sets(st.integers(1, 30)), st.integers(1, 40))
def test_split_characters_are_never_replaced(text, cuts, max_tokens):
    data = text.encode()
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    pieces = [data[start:end] for start, end in itertools.pairwise(edges)]
    finisher, streamed = finisher_for([b"", b"", *pieces], max_tokens), ""
    shown = b""
    for token_id in range(2, len(pieces) + 2):
        finisher.feed(Token(token_id))
        piece, released = finisher.take()
        streamed, shown = streamed + piece, shown + b"".join(token.data for token in released)
        assert streamed == shown.decode(errors="ignore")
    assert streamed == b"".join(pieces[:max_tokens]).decode(errors="ignore")
    assert shown == streamed.encode()


def test_a_stop_string_across_tokens_is_cut_out_of_the_first():
    texts, finisher = stream([b"one", b" two E", b"N", b"D three", b"four"], stop="END")
    assert texts == ["one", "", "", " two ", ""]
    assert (finisher.reason, finisher.num_tokens) == ("stop", 4)


@pytest.mark.parametrize(
    ("params", "text", "count"),
    [
        ({}, "ab", 4),
        ({"skip_special_tokens": False}, "abab", 4),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "abab<eos>", 4),
        ({"stop": "ba"}, "a", 2),
        ({"stop": "ba", "include_stop_str_in_output": True}, "aba", 2),
        ({"stop": "ab", "skip_special_tokens": False}, "", 2),
    ],
)
def test_special_tokens_are_shown_and_stop_as_asked(params, text, count):
    finisher = finisher_for(**params)
    for token_id in (3, 2, 4, EOS):
        finisher.feed(Token(token_id))
    assert (finisher.take()[0], finisher.num_tokens, finisher.reason) == (text, count, "stop")


def test_held_text_is_not_searched_again_for_each_token(monkeypatch):
    searches = []
    monkeypatch.setattr(finish, "bisect_right", lambda *a: searches.append(1) or bisect_right(*a))
    stop = ["a" * 1023 + "b", *(f"a{number}" * 300 for number in range(63))]
    texts, finisher = stream([b"a"] * 3000, stop=stop, max_tokens=4000)
    assert ("".join(texts), finisher.reason) == ("a" * (3000 - 1023), None)
    assert 3000 <= len(searches) <= 2 * 3000


def test_a_near_miss_is_flushed():
    assert stream([b"E", b"N", b"d"], stop="END")[0] == ["", "", "ENd"]
    assert stream([b"E", b"N"], stop="END", max_tokens=2)[0] == ["", "EN"]
    _, finisher = stream([b"E", b"N"], stop="END")
    finisher.feed(Token(OTHER_EOS))
    assert (finisher.take()[0], finisher.reason) == ("EN", "stop")


def test_a_stop_on_the_last_allowed_token_is_a_stop():
    assert stream([b"a", b"b"], stop="b", max_tokens=2)[1].reason == "stop"


def test_min_tokens_outlasts_a_stop_string():
    texts, finisher = stream([b"x", b"x", b"y", b"x"], stop="x", min_tokens=2)
    assert ("".join(texts), finisher.reason, finisher.num_tokens) == ("xxy", "stop", 4)


@pytest.mark.parametrize(("ignore_eos", "banned"), [(False, {EOS, OTHER_EOS, 5}), (True, {5})])
def test_stop_ids_are_banned_until_min_tokens(ignore_eos, banned):
    finisher = finisher_for(min_tokens=2, stop_token_ids=[5], ignore_eos=ignore_eos)
    for _ in range(2):
        assert set(finisher.banned()) == banned
        finisher.feed(Token(3))
    assert not finisher.banned()


@pytest.mark.parametrize(
    ("params", "prompt", "context", "pool", "limit"),
    [
        ({}, 90, 100, 500, 10),
        ({}, 90, 500, 96, 6),
        ({}, 99, 100, 100, 1),
        ({"max_tokens": 9}, 90, 100, 500, 9),
        ({"max_tokens": 10, "min_tokens": 10}, 90, 100, 500, 10),
        ({"max_completion_tokens": 4}, 90, 100, 500, 4),
        ({"max_tokens": 3, "max_completion_tokens": 400}, 90, 100, 500, 3),
        ({"max_tokens": 400, "max_completion_tokens": 3}, 90, 100, 500, 3),
    ],
)
def test_token_limit(params, prompt, context, pool, limit):
    assert token_limit(SamplingParams(**params), prompt, context, pool) == limit


@pytest.mark.parametrize(
    ("params", "prompt", "pool", "param", "message"),
    [
        ({}, 100, 500, "prompt", "maximum context length is 100 tokens.* 100 tokens"),
        ({}, 96, 96, "prompt", "maximum context length is 96 tokens.* 96 tokens .* KV pool"),
        ({"max_tokens": 11}, 90, 500, "max_tokens", "is 100 tokens.* 90 tokens .* 11 make 101"),
        ({"max_completion_tokens": 7}, 90, 96, "max_completion_tokens", "96 tokens.* 97.* KV pool"),
        ({"max_tokens": 4, "min_tokens": 5}, 90, 500, "min_tokens", "5 .* limit of 4"),
        ({"min_tokens": 11}, 90, 500, "min_tokens", "11 .* limit of 10"),
    ],
)
def test_what_could_never_fit_is_refused_with_its_numbers(params, prompt, pool, param, message):
    with pytest.raises(RequestError, match=message) as caught:
        token_limit(SamplingParams(**params), prompt, 100, pool)
    assert caught.value.param == param
    assert caught.value.code == (None if param == "min_tokens" else "context_length_exceeded")


@pytest.mark.parametrize(
    ("token_ids", "params", "expected"),
    [
        ([3, 9, 10], {"stop": ["b", "aé"]}, "aé"),
        ([7], {"stop": ["b", "ab"], "include_stop_str_in_output": True}, "ab"),
        ([3, 4], {"stop_token_ids": [4]}, 4),
        ([3, 2], {"stop": "ba"}, "ba"),  # a special token's name
        ([3, EOS], {"stop": "b"}, None),
        ([3, 3], {"stop": "b", "max_tokens": 2}, None),
    ],
)
def test_the_stop_reason_is_the_requests_own_stop(token_ids, params, expected):
    finisher = finisher_for(**params)
    for token_id in token_ids:
        finisher.feed(Token(token_id))
    assert finisher.reason and finisher.stop_reason == expected
