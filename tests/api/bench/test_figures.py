"""From bytes with given times to figures. No clock is read."""

import numpy as np
import pytest

from mmserve.api.bench.client import arrival_times
from mmserve.api.bench.results import summarise
from mmserve.api.bench.stream import Answer, read_stream
from support.mock_chat import chunk, event, usage, words


def test_only_chunks_with_tokens_are_timed():
    details = {"prompt_tokens_details": {"cached_tokens": 4}}
    pieces = [
        (1, b": keep-alive\n\n" + chunk(role="assistant", content="")),
        (2, chunk(reasoning_content="Hm. ")),
        (3, chunk(content="")),
        (4, chunk(content="Hi ")),
        (5, chunk(tool_calls=[{"index": 0, "function": {"name": "f", "arguments": "{}"}}])),
        (6, chunk("stop")),
        (7, usage(6, completion_tokens_wo_jump_forward=4, **details)),
        (8, b"data: [DONE]\n\n"),
    ]
    assert read_stream(0, pieces) == Answer(0, 7, None, "Hm. Hi f{}", [2, 3, 4, 5], 10, 4, 6, 4)


def test_any_cut_and_line_ending_reads_the_same():
    stream = words("é", "\u2028").replace(rb"\u00e9", "é".encode())
    stream = stream.replace(rb"\u2028", "\u2028".encode()).replace(b"\n", b"\r\n")
    answer = read_stream(0, [(1, bytes([byte])) for byte in stream.replace(b"data: ", b"data:")])
    assert (answer.error, answer.text, answer.token_times) == (None, "é\u2028", [1, 1])


def test_an_empty_answer_has_a_first_token():
    assert read_stream(0, [(3, chunk("stop", role="assistant", content=""))]).token_times == [3]


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (b"", "no finish_reason"),
        (chunk(content="a") + b"data: [DONE]\n\n", "no finish_reason"),
        (chunk(content="a") + event({"error": {"message": "the engine died"}}), "the engine died"),
        (b"data: <html>\n\n", "not a stream"),
        (event([1]), "not a stream"),
        (chunk("stop") + usage("many"), "not a stream"),
    ],
)
def test_a_broken_stream_is_a_failure(stream, message):
    assert message in read_stream(0, [(1, stream)]).error


def test_figures_worked_by_hand():
    drafted = {"prompt_tokens": 40, "cached_tokens": 10, "completion_tokens": 7, "steps": 3}
    answers = [
        Answer(sent=10, ended=14, token_times=[11, 12, 14], **drafted),
        Answer(sent=10, ended=17, token_times=[13, 17]),
        Answer(sent=15, ended=20, token_times=[20], completion_tokens=1),
        Answer(sent=10, ended=10.5, error="HTTP 500"),
    ]
    figures = summarise(answers, max_tokens=6)
    assert (figures.duration, figures.requests_per_second, figures.tokens_per_second) == (
        10,
        0.3,
        1,
    )
    assert dict(figures.ttft) == pytest.approx({"mean": 3, "p50": 3, "p90": 4.6, "p99": 4.96})
    assert figures.tpot.mean == (3 / 6 + 4 / 1) / 2
    assert (figures.inter_token.mean, figures.inter_token.p50) == (7 / 3, 2)
    assert figures.end_to_end.p50 == 5
    assert (figures.tokens_per_step, figures.cached_share) == (10 / 6, 0.25)
    assert (figures.peak_running, figures.failed, figures.without_usage) == (2, 1, 1)
    assert (figures.over_limit, summarise(answers, max_tokens=7).over_limit) == (1, 0)


def test_arrivals_are_poisson_and_seeded():
    gaps = np.diff(arrival_times(20_000, 4, seed=1))
    assert gaps.mean() == pytest.approx(0.25, rel=0.001)
    assert gaps.std() == pytest.approx(0.25, rel=0.05)
    assert (gaps > 0.25).mean() == pytest.approx(1 / np.e, abs=0.01)
    assert arrival_times(5, 4, seed=1) == arrival_times(5, 4, seed=1) != arrival_times(5, 4, seed=2)
