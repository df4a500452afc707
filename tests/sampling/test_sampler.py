"""Penalties, bias, masks and logprobs, against values worked out by hand."""

import math

import pytest
import torch

from mmserve.kernels import load_kernels
from mmserve.request import Token
from support.choices import EOS, choice_of, draw

LOGITS = [2.0, -1.0, 4.0, 0.5, -3.0, 1.0]


@pytest.fixture(scope="module")
def kernels():
    return load_kernels("cpu")


def pick(kernels, logits, *choices):
    return [token for (token,) in draw(kernels, torch.tensor(logits), choices)]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, LOGITS),
        # The prompt counts for repetition, once for each token; the other two see only the answer.
        ({"repetition_penalty": 2}, [2, -2, 2, 0.25, -6, 1]),
        ({"repetition_penalty": 0.5}, [2, -0.5, 8, 1, -1.5, 1]),
        ({"frequency_penalty": 0.5}, [2, -1, 2.5, 0.5, -3.5, 1]),
        ({"presence_penalty": -1.5}, [2, -1, 5.5, 0.5, -1.5, 1]),
        ({"logit_bias": {5: -100, 1: 2.5}}, [2, 1.5, 4, 0.5, -3, -99]),
        ({"min_tokens": 5, "stop_token_ids": [3]}, [-math.inf, -1, 4, -math.inf, -3, 1]),
        ({"min_tokens": 4, "stop_token_ids": [3]}, LOGITS),
        ({"min_tokens": 5, "ignore_eos": True}, LOGITS),
        ({"min_tokens": 5, "logit_bias": {EOS: 100}}, [-math.inf, *LOGITS[1:]]),
        (
            {
                "repetition_penalty": 2,
                "frequency_penalty": 1,
                "presence_penalty": 0.25,
                "logit_bias": {2: 10},
            },
            [2, -2, 4 / 2 - 3 - 0.25 + 10, 0.25, -3 * 2 - 1 - 0.25, 1],
        ),
    ],
)
def test_adjusted_logits(kernels, monkeypatch, params, expected):
    seen, sample_kernel = [], kernels.sample

    def spy(logits, *arguments):
        seen.extend(logits.tolist())
        return sample_kernel(logits, *arguments)

    monkeypatch.setattr(kernels, "sample", spy)
    history = {"prompt": [1, 3, 3, 2], "answer": [2, 4, 2, 2]}
    tokens = pick(kernels, LOGITS, choice_of(**history), choice_of(**history, **params))
    assert seen == [LOGITS, expected]
    assert [token.id for token in tokens] == [2, expected.index(max(expected))]


def test_penalties_leave_the_first_token_alone(kernels):
    choice = choice_of(prompt=[2], frequency_penalty=2, presence_penalty=2)
    assert pick(kernels, LOGITS, choice) == [Token(2)]


def test_logprobs_are_the_models_own_and_each_row_gets_what_it_asked_for(kernels):
    logits = [math.log(share) + 7 for share in (0.1, 0.2, 0.4, 0.25, 0.03, 0.02)]
    settings = {"temperature": 0.3, "top_k": 1, "logit_bias": {4: 50}, "repetition_penalty": 2}
    tokens = pick(
        kernels,
        logits,
        choice_of(logprobs=True, top_logprobs=1),
        choice_of(),
        choice_of(logprobs=True, top_logprobs=3, prompt=[2, 4], **settings),
        choice_of(logprobs=True),
    )

    def log(share):
        return pytest.approx(math.log(share), abs=1e-5)

    assert tokens == [
        Token(2, log(0.4), ((2, log(0.4)),)),
        Token(2),
        Token(4, log(0.03), ((2, log(0.4)), (3, log(0.25)), (1, log(0.2)))),
        Token(2, log(0.4)),
    ]


def test_logprobs_are_finite(kernels):
    choice = choice_of(logprobs=True, top_logprobs=3)
    (token,) = pick(kernels, [-math.inf, 0.0, -1e30], choice)
    assert token.top_logprobs == ((1, 0), (2, -9999), (0, -9999))


@pytest.mark.parametrize("temperature", [0, 1e-40, 9e-6])
def test_a_vanishing_temperature_is_greedy_and_ties_go_to_the_lowest_id(kernels, temperature):
    choices = [choice_of(temperature=temperature, seed=seed) for seed in range(20)]
    assert set(pick(kernels, [10.0, 30.0, 30.0, 30.0], *choices)) == {Token(1)}


def test_a_token_does_not_depend_on_its_row_or_neighbours(kernels):
    choices = [
        choice_of(temperature=3, seed=seed, top_k=[0, -1, 3, 10**12][seed % 4], logprobs=seed < 9)
        for seed in (*range(30), -(2**63), 2**64 - 1)
    ]
    alone = [pick(kernels, LOGITS, choice)[0] for choice in choices]
    assert pick(kernels, LOGITS, *reversed(choices)) == alone[::-1]
    assert len({token.id for token in alone}) > 3
