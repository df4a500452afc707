"""Sequences to sample for, without an engine."""

from collections import defaultdict

import torch

from mmserve.distributed.ranks import SINGLE_RANK
from mmserve.engine.runner_inputs import make_scheduler_output
from mmserve.finish import StopCriteria
from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.request import Prompt, Request, Token
from mmserve.runner.runner_output import RunnerOutput
from mmserve.runner.tables import RequestTables
from mmserve.runner.verifier import TreeVerifier
from mmserve.sampling.sampler import Sampler
from mmserve.sampling_params import SamplingParams
from mmserve.scheduler.batch import ScheduledBatch
from mmserve.scheduler.encoder_cache import EncoderBatch
from mmserve.scheduler.sequence import Sequence, SequenceGroup, SharedParams
from mmserve.spec.tree import NO_DRAFT, Trees

EOS = 0


def group_of(request, eos_token_ids=()):
    stops = StopCriteria(request.params, eos_token_ids, defaultdict(bytes), {})
    return SequenceGroup(request, SharedParams(request.params, stops))


def choice_of(prompt=(1,), answer=(), index=0, **params):
    """Greedy unless `params` say otherwise."""
    params = SamplingParams(**{"temperature": 0, "seed": 0} | params)
    request = Request("id", Prompt(list(prompt)), params, max_tokens=10**6)
    sequence = Sequence(group_of(request, {EOS}), index)
    for token_id in answer:
        sequence.append(Token(token_id))
    return sequence


def draw(kernels, logits, choices, steps=1):
    """Each choice's next tokens, all from one row of logits, as the runner would sample them."""
    length = max(len(choice.token_ids) for choice in choices) + steps
    tables = RequestTables(len(choices), length, 0, kernels.device)
    sampler = Sampler(kernels, tables.num_reqs, len(logits))
    for req_index, choice in enumerate(choices):
        choice.req_index = req_index
    step = make_scheduler_output(
        ScheduledBatch(0, EncoderBatch(0), new_seqs=choices, decode_seqs=choices), NO_DRAFT
    )
    tables.add_requests(step.new_requests)
    sampler.add_requests({new.req_index: new.settings for new in step.new_requests})
    verifier, answers = TreeVerifier(sampler, tables, SINGLE_RANK), [[] for _ in choices]
    for _ in range(steps):
        seqs = tables.read(torch.arange(len(choices)), length, 0)
        rows, trees = logits.repeat(len(choices), 1), Trees.chains(seqs.root_ids[:, None])
        output = RunnerOutput(
            AsyncHostCopy(*verifier.verify(rows, seqs, trees, step.decodes.flags, None))
        )
        for index, choice in enumerate(choices):
            answers[index] += output.tokens(index, choice.request.params)
    return answers
