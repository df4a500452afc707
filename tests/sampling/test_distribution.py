"""Sampled tokens follow the model's distribution. The seeds are fixed, so nothing here flakes."""

import itertools
from collections import Counter, defaultdict

import pytest
import torch

from mmserve.config import EngineOptions
from mmserve.engine.core import Engine
from mmserve.engine.validation import make_request
from mmserve.kernels import load_kernels
from mmserve.models.model_config import load_model_config
from mmserve.request import Prompt
from mmserve.runner.loading import load_model
from mmserve.sampling_params import SamplingParams
from support.choices import choice_of, draw
from support.heads import write_random_head
from support.reference import Reference

SHARES = torch.tensor([0.05, 0.35, 0.02, 0.25, 0.15, 0.08, 0.1])
LARGE_VOCABULARY = 152_000


@pytest.fixture(scope="module")
def kernels():
    return load_kernels("cpu")


def follows(outcomes, weights):
    """Pearson's test, at a level of 1e-4, of outcomes against {outcome: weight}."""
    counts, scale = Counter(outcomes), len(outcomes) / sum(weights.values())
    if not all(weights.get(outcome) for outcome in counts):
        return False
    cells = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for outcome, weight in weights.items():
        if expected := weight * scale:
            cells[outcome if expected >= 5 else "rare"] += torch.tensor([counts[outcome], expected])
    statistic = sum((count - expected) ** 2 / expected for count, expected in cells.values())
    return bool(torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), statistic / 2) > 1e-4)


def by_id(weights):
    return dict(enumerate(weights.tolist()))


def draw_ids(*arguments, **keywords):
    return [[token.id for token in tokens] for tokens in draw(*arguments, **keywords)]


def draw_many(kernels, logits, seeds, steps, **params):
    params = {"temperature": 1, "ignore_eos": True} | params
    choices = [choice_of(seed=seed, **params) for seed in range(seeds)]
    return list(itertools.chain(*draw_ids(kernels, logits, choices, steps)))


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({}, range(7)),
        ({"temperature": 0.6}, range(7)),
        ({"temperature": 2}, range(7)),
        ({"top_k": 3}, [1, 3, 4]),
        ({"top_p": 0.8}, [1, 3, 4, 6]),
        ({"min_p": 0.2}, [1, 3, 4, 5, 6]),
        ({"top_k": 3, "top_p": 0.78}, [1, 3]),  # a share of what top_k left
        ({"temperature": 0.5, "top_p": 0.8}, [1, 3]),  # after the temperature
    ],
)
def test_small_vocabulary(kernels, params, kept):
    tokens = draw_many(kernels, SHARES.log(), seeds=100, steps=100, **params)
    weights = SHARES ** (1 / params.get("temperature", 1)) * torch.isin(
        torch.arange(7), torch.tensor(kept)
    )
    assert follows(tokens, by_id(weights))
    assert not follows(tokens, by_id(weights**1.5))


def test_steps_choices_and_seeds_are_independent(kernels):
    choices = [
        choice_of(temperature=1, ignore_eos=True, seed=seed, index=index)
        for seed, index in [(1, 0), (1, 1), (2, 0), (1 + 2**32, 0), (1, 11), (11, 1)]
    ]
    answers = draw_ids(kernels, SHARES.log(), choices, steps=2000)
    shares = by_id(SHARES)
    pairs = {(a, b): shares[a] * shares[b] for a in shares for b in shares}
    assert follows(list(zip(answers[0][::2], answers[0][1::2], strict=True)), pairs)
    assert not follows(list(zip(answers[0], answers[0], strict=True)), pairs)
    for first, second in itertools.permutations(answers, 2):
        for lag in (0, 1):  # a sum of seed, choice and step would repeat one step later
            assert follows(list(zip(first, second[lag:], strict=False)), pairs)


LIKELY_IDS = [151_999, 0, 65_536, 131_072, 7, 100_003, 65_535]


def test_a_large_vocabulary_gives_no_junk_token(kernels):
    """A uniform that rounded to 1 would make infinite noise, about once in 220 of these draws."""
    logits = torch.full((LARGE_VOCABULARY,), -40.0)
    logits[LIKELY_IDS] = SHARES.log()
    tokens = draw_many(kernels, logits, seeds=20, steps=100)
    assert follows(tokens, dict(zip(LIKELY_IDS, SHARES.tolist(), strict=True)))


@pytest.mark.parametrize(
    ("params", "has_tail"),
    [({}, True), ({"top_k": 7}, False), ({"top_p": 0.495}, False), ({"min_p": 0.01}, False)],
)
def test_a_long_tail_gets_its_share_unless_it_is_filtered(kernels, params, has_tail):
    """Half the mass is spread over the whole vocabulary, where only extreme noise can reach it."""
    logits = torch.full((LARGE_VOCABULARY,), 1 / LARGE_VOCABULARY).log()
    logits[LIKELY_IDS] = SHARES.log()
    tokens = draw_many(kernels, logits, seeds=20, steps=100 if has_tail else 25, **params)
    weights = dict(zip(LIKELY_IDS, SHARES.tolist(), strict=True))
    tail = [token for token in tokens if token not in weights]
    outcomes = [token if token in weights else "tail" for token in tokens]
    assert follows(outcomes, weights | {"tail": has_tail})
    assert not follows(outcomes, weights | {"tail": 0.7})
    if has_tail:
        assert follows([t * 10 // LARGE_VOCABULARY for t in tail], dict.fromkeys(range(10), 1))
        assert follows([t % 16 for t in tail], dict.fromkeys(range(16), 1))
        assert len(set(tail)) > 0.98 * len(tail)


@torch.no_grad()
def answer_weights(model, prompt, token_ids, length, temperature):
    """transformers' probability of every answer that is made of `token_ids`."""
    answers = torch.cartesian_prod(*[torch.arange(len(token_ids))] * length)
    answer_ids = torch.tensor(token_ids)[answers]
    inputs = torch.cat([torch.tensor(prompt).expand(len(answers), -1), answer_ids], dim=1)
    logits = model(inputs).logits[:, len(prompt) - 1 : -1, token_ids]
    shares = (logits / temperature).softmax(2).gather(2, answers[:, :, None]).prod(1)
    return dict(zip(map(tuple, answer_ids.tolist()), shares.flatten().tolist(), strict=True))


def test_answers_through_a_draft_tree_follow_the_target(checkpoint, tmp_path):
    folder, prompt, temperature = checkpoint("qwen2"), [40, 41, 42, 43], 2.0
    head = write_random_head(folder, tmp_path, draft_vocab_size=6)
    # Only what the head can draft is allowed, or its random drafts would never be accepted.
    d2t = torch.load(head / "pytorch_model.bin")["d2t"]
    token_ids = (d2t + torch.arange(6))[:4].tolist()
    tree_options = {"draft_steps": 2, "draft_topk": 2, "draft_tokens": 5}
    options = EngineOptions(
        str(folder), device="cpu", draft=str(head), max_model_len=16, **tree_options
    )
    config = load_model_config(str(folder))
    engine = Engine(load_model(config, options), options, [b""] * config.decoder.vocab_size)
    asked = {"max_tokens": 4, "temperature": temperature, "ignore_eos": True, "n": 100}
    for seed in range(30):
        params = SamplingParams(seed=seed, logit_bias=dict.fromkeys(token_ids, 100), **asked)
        engine.add(make_request(Prompt(prompt), params, config, engine.info))
    answers = defaultdict(tuple)
    while not engine.is_idle:
        for delta in engine.step():
            answers[delta.request_id, delta.index] += tuple(token.id for token in delta.tokens)

    assert 1000 < engine.stats.accepted_draft_tokens < 5000  # of at most 6000
    model, outcomes = Reference(folder).model, list(answers.values())
    assert follows(outcomes, answer_weights(model, prompt, token_ids, 4, temperature))
    assert not follows(outcomes, answer_weights(model, prompt, token_ids, 4, temperature * 1.2))
