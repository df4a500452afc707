"""The parts of the replicas that need no Ray."""

import asyncio
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmserve.api.options import ServerOptions
from mmserve.api.protocols.chat import ChatAnswer, ChatBody
from mmserve.api.replicas.affinity import KEY_TOKENS, affinity_key, is_overloaded
from mmserve.api.replicas.config import read_config
from mmserve.api.replicas.pool import total_stats
from mmserve.api.replicas.resume import MAX_ATTEMPTS, ReplicaLost, ResumableRequest
from mmserve.config import ConfigError
from mmserve.finish import Finisher, StopCriteria
from mmserve.reply_format import CallFormat, ReplyFormat
from mmserve.request import (
    Delta,
    EngineStats,
    Failure,
    MediaSpan,
    Prompt,
    PromptLogprobs,
    Request,
    Token,
    Usage,
)
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams

CALLS = CallFormat("<tool_call>", "</tool_call>", "arguments", "\n")
REQUEST = Request(
    "ours",
    Prompt([1, 2, 3]),
    SamplingParams(n=2, seed=5, logprobs=True, stop=["END"]),
    max_tokens=200,
    reply_format=ReplyFormat("optional", CALLS, ("look",), calls_are_constrained=True),
)
# A token is a byte, so characters and the stop string span several, and "EN" is held back.
TOKEN_BYTES = [bytes([byte]) for byte in range(256)]
ANSWERS = [
    f'<think>é ENo</think>\n\n{CALLS.head("look")}{{"at": "🐈"}}{CALLS.tail}END'.encode(),
    "né ENough 🐈 END".encode(),
]


def engine_deltas(sizes, answers=ANSWERS):
    """One run's deltas. The choices take turns, with steps of these sizes over and over."""
    stops = StopCriteria(REQUEST.params, (), TOKEN_BYTES, {})
    finishers = [Finisher(stops, REQUEST.max_tokens) for _ in answers]
    deltas = []
    while open_choices := [i for i, finisher in enumerate(finishers) if not finisher.reason]:
        index = open_choices[len(deltas) % len(open_choices)]
        finisher = finishers[index]
        for byte in answers[index][finisher.num_tokens :][: sizes[len(deltas) % len(sizes)]]:
            finisher.feed(Token(byte, -finisher.num_tokens / 8))
        usage = Usage(finisher.num_tokens, 0, 1, 0, 0) if finisher.reason else None
        deltas.append(Delta("theirs", index, *finisher.take(), finisher.reason, usage))
    return deltas


def events_of(*runs):
    """Each run is a list of deltas to yield and errors to raise."""
    events, remaining = [], iter(runs)

    async def run(request):
        assert request is REQUEST
        for step in next(remaining):
            if isinstance(step, Exception):
                raise step
            yield [step]

    resumable = ResumableRequest(REQUEST, events.append)
    asyncio.run(resumable.answer(run))
    resumable.abort()  # as the pool does, however the answer ended
    assert {event.request_id for event in events} == {"ours"}
    return events


def as_a_client_sees(deltas):
    admin = SimpleNamespace(bind_fingerprint=lambda adapter: str)
    frontend = SimpleNamespace(model_name="m", token_bytes=None, admin=admin)
    answer = ChatAnswer(REQUEST, frontend, ChatBody(messages=[{}], stream=True))
    seen = defaultdict(list)
    for delta in deltas:
        (choice,) = answer.chunk(delta.index, delta)["choices"]
        parts = choice["delta"] | {"logprobs": choice["logprobs"]["content"]}
        calls = parts.pop("tool_calls", [])
        parts["arguments"] = "".join(call["function"]["arguments"] for call in calls)
        parts["call_ids"] = [call["id"] for call in calls if "id" in call]
        parts["reasons"] = filter(None, [choice["finish_reason"]])
        for name, items in parts.items():
            seen[choice["index"], name] += items
    return seen, answer.usage()


step_sizes = st.lists(st.integers(1, 9), min_size=1, max_size=5)
cut_runs = st.tuples(step_sizes, st.floats(0, 1), st.booleans())


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(cut_runs, min_size=1, max_size=MAX_ATTEMPTS - 1), step_sizes)
def test_a_client_cannot_tell_that_replicas_died(lost_runs, last_sizes):
    runs = []
    for sizes, share, raises in lost_runs:
        deltas = engine_deltas(sizes)
        runs.append(deltas[: int(share * len(deltas))] + [ReplicaLost()] * raises)
    seen, usage = as_a_client_sees(events_of(*runs, engine_deltas(last_sizes)))

    assert (seen, usage) == as_a_client_sees(engine_deltas([1]))
    assert "".join(seen[0, "reasoning_content"]) == "é ENo"
    assert json.loads("".join(seen[0, "arguments"])) == {"at": "🐈"}
    assert "".join(seen[1, "content"]) == "né ENough 🐈 "
    assert (seen[0, "reasons"], seen[1, "reasons"]) == (["tool_calls"], ["stop"])


def test_an_undisturbed_run_passes_as_it_is():
    deltas = engine_deltas([1])
    assert events_of(deltas) == [replace(delta, request_id="ours") for delta in deltas]


@pytest.mark.parametrize("num_sent", [0, 1, 5])
def test_the_prompts_logprobs_are_sent_once_with_the_first_delta(num_sent):
    scores = PromptLogprobs(np.zeros(2), np.ones(2), np.zeros((2, 0)), np.zeros((2, 0)))
    lost, last = engine_deltas([1]), engine_deltas([4])
    lost[0].prompt_logprobs = last[0].prompt_logprobs = scores
    first, *others = (delta.prompt_logprobs for delta in events_of(lost[:num_sent], last))
    assert first is scores and not any(others)


def test_another_answer_is_an_error_and_is_not_spliced_on():
    first = engine_deltas([4])[:4]
    *deltas, last = events_of(first, engine_deltas([1], [b"<thank you END", ANSWERS[1]]))
    assert isinstance(last, Failure) and "another answer" in last.message
    assert [delta.text for delta in deltas] == [delta.text for delta in first]


def test_an_answer_that_ends_sooner_is_an_error():
    first = engine_deltas([4])[:4]
    last = events_of(first, [replace(first[0], finish_reason="length")])[-1]
    assert isinstance(last, Failure) and "another answer" in last.message


def test_a_request_that_kills_replicas_is_given_up():
    (failure,) = events_of(*[[ReplicaLost()]] * MAX_ATTEMPTS, engine_deltas([1]))
    assert f"{MAX_ATTEMPTS} replicas died" in failure.message


def test_a_refusal_ends_only_the_open_choices():
    first = engine_deltas([1, 100])[:2]
    events = events_of(first, [RequestError("no room")])
    ends = [(event.index, event.finish_reason, event.problem) for event in events[1:]]
    assert ends == [(1, "stop", ""), (0, "abort", "no room")]


def test_choices_that_never_began_end_in_one_event():
    events = []
    ResumableRequest(replace(REQUEST, params=SamplingParams(n=100)), events.append).abort()
    assert [(event.index, event.num_finished) for event in events] == [(0, 100)]


def test_the_first_image_or_else_the_first_tokens_pick_the_replica():
    def key(token_ids, *digests):
        images = tuple(MediaSpan(0, 1, one, np.zeros(1, np.uint8), (1, 1, 1)) for one in digests)
        return affinity_key(replace(REQUEST, prompt=Prompt(token_ids, images)))

    start = list(range(KEY_TOKENS))
    assert key([*start, 1]) == key([*start, 2, 3]) != key([*start[:-1], 0, 1])
    assert key([1], b"cat") == key([2], b"cat", b"dog") != key([1], b"dog")


@pytest.mark.parametrize(("idlest", "most"), [(0, 3), (100, 128)])
def test_a_replica_is_preferred_until_it_is_well_ahead(idlest, most):
    assert not is_overloaded(most, [most, idlest])
    assert is_overloaded(most + 1, [most + 1, idlest])


def test_counters_keep_the_dead_and_gauges_do_not():
    dead, one, other = (
        EngineStats(num_running=count, kv_cache_usage=count / 8, generation_tokens=count)
        for count in (1, 2, 4)
    )
    expected = EngineStats(num_running=6, kv_cache_usage=3 / 8, generation_tokens=7)
    assert total_stats([one, other], [dead, one, other]) == expected
    assert total_stats([], [dead]) == EngineStats(generation_tokens=1)


def test_the_example_config_starts_a_private_cluster():
    config = read_config(Path(__file__).parents[2] / "examples" / "replicas.toml")
    assert config.address is None
    assert config.deployment["ray_actor_options"] == {"num_cpus": 1}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("version: 1", "as TOML"),
        ("", "version = 1"),
        ("version = 2", "version = 1"),
        ("version = 1\nreplicas = 2", "'replicas' is not one of"),
        ("version = 1\nhealth_check_period_s = '5'", "must be a number"),
        ("version = 1\naddress = 'local'", "leave address out"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, problem):
    (path := tmp_path / "replicas.toml").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        read_config(path)


@pytest.mark.parametrize("options", [{"replicas": 0}, {"replica_config": Path("replicas.toml")}])
def test_bad_replica_flags_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        ServerOptions(**options)
