"""Sequences to sample for, without an engine."""

from collections import defaultdict

import torch

from mmserve.distributed.ranks import SINGLE_RANK
from mmserve.finish import StopCriteria
from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.request import Prompt, Request, SamplingParams, Token
from mmserve.runner.runner_output import RunnerOutput
from mmserve.runner.scheduler_output import scheduler_output
from mmserve.runner.tables import RequestTables
from mmserve.runner.verifier import TreeVerifier
from mmserve.sampling.sampler import Sampler
from mmserve.scheduler.encoder_cache import EncoderPlan
from mmserve.scheduler.plan import Plan
from mmserve.scheduler.sequence import Choices, Sequence, SharedParams
from mmserve.spec.tree import NO_DRAFT, Trees

EOS = 0


def choices_of(request, eos_token_ids=()):
    stops = StopCriteria(request.params, eos_token_ids, defaultdict(bytes), {})
    return Choices(request, SharedParams(request.params, stops))


def choice_of(prompt=(1,), answer=(), index=0, **params):
    """Greedy unless `params` say otherwise."""
    params = SamplingParams(**{"temperature": 0, "seed": 0} | params)
    request = Request("id", Prompt(list(prompt)), params, max_tokens=10**6)
    sequence = Sequence(choices_of(request, {EOS}), index)
    for token_id in answer:
        sequence.append(Token(token_id))
    return sequence


def draw(kernels, logits, choices, steps=1):
    """Each choice's next tokens, all from one row of logits, as the runner would choose them."""
    length = max(len(choice.token_ids) for choice in choices) + steps
    tables = RequestTables(len(choices), length, 0, kernels.device)
    sampler = Sampler(kernels, tables.num_rows, len(logits))
    for row, choice in enumerate(choices):
        choice.row = row
    orders = scheduler_output(Plan(0, EncoderPlan(0), admitted=choices, streams=choices), NO_DRAFT)
    tables.admit(orders.new_requests)
    sampler.admit({new.row: new.settings for new in orders.new_requests})
    chooser, answers = TreeVerifier(sampler, tables, SINGLE_RANK), [[] for _ in choices]
    for _ in range(steps):
        at = tables.read(torch.arange(len(choices)), length, 0)
        rows, trees = logits.repeat(len(choices), 1), Trees.chains(at.root_ids[:, None])
        outcomes = RunnerOutput(
            AsyncHostCopy(*chooser.choose(rows, at, trees, orders.streams.needs, None))
        )
        for place, choice in enumerate(choices):
            answers[place] += outcomes.tokens(place, choice)
    return answers
