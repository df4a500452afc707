"""Checks that the CPU's draft trees, which C++ builds and verifies, equal the tensor code's."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mmserve.check.report import Mismatch
from mmserve.check.workload import request
from mmserve.config import PAGE_SIZE
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.native import load_extension
from mmserve.layers.rope import RopeTable
from mmserve.request import Prompt
from mmserve.runner.eagle_drafter import EagleDrafter
from mmserve.runner.loading import Model
from mmserve.runner.native_trees import NativeEagleDrafter, NativeTables, NativeTreeVerifier
from mmserve.runner.scheduler_output import NewRequest, SamplingFlags
from mmserve.runner.tables import RequestTables
from mmserve.runner.verifier import NO_TOKEN, TreeVerifier
from mmserve.sampling.sampler import Sampler, SamplerSettings
from mmserve.spec.tree import DraftTreeConfig

_TREES = [DraftTreeConfig(*sizes) for sizes in ((1, 1, 2), (3, 1, 4), (4, 2, 8), (3, 4, 12))]
_TREES += [DraftTreeConfig(2, 2, 9), DraftTreeConfig(5, 6, 4)]  # too few candidates, and too many
_SAMPLING = [{}, {"temperature": 0.7}, {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.1}]
_PAGES_PER_SEQ = 4


def check_native_trees(model: Model) -> str:
    assert model.head and isinstance(model.kernels, CpuKernels)
    sizes = len(_SAMPLING), _PAGES_PER_SEQ * PAGE_SIZE, len(_SAMPLING) * _PAGES_PER_SEQ
    sampler = Sampler(model.kernels, len(_SAMPLING) + 1, model.config.decoder.vocab_size)
    plain = RequestTables(*sizes, model.kernels.device)
    native = NativeTables(load_extension(model.kernels.instruction_set), *sizes)
    drafters = (
        EagleDrafter(model.head, plain, sampler),
        NativeEagleDrafter(model.head, native, sampler),
    )
    verifiers = (
        TreeVerifier(sampler, plain, model.ranks),
        NativeTreeVerifier(sampler, native, model.ranks),
    )
    runs = [
        _results(model, sampler, *parts)
        for parts in zip((plain, native), drafters, verifiers, strict=True)
    ]
    num_accepted = num_broken = 0
    for (name, expected), (_, actual) in zip(*runs, strict=True):
        if not torch.equal(actual, expected):
            raise Mismatch(f"{name} differ from the tensor code's")
        num_accepted += int((expected - 1).sum()) if name == "num_new_tokens" else 0
        num_broken += int((expected == NO_TOKEN).sum()) if name == "new tokens" else 0
    if not (num_accepted and num_broken):
        raise Mismatch("no draft was accepted, or no NaN was seen, so little was compared")
    return f"{len(_TREES)} sizes of tree, with {num_accepted} accepted drafts"


def _results(
    model: Model,
    sampler: Sampler,
    tables: RequestTables,
    drafter: EagleDrafter,
    verifier: TreeVerifier,
) -> Iterator[tuple[str, Tensor]]:
    """Steps a few sequences with each size of tree, on logits that favour the drafts."""
    config, random = model.config.decoder, torch.Generator().manual_seed(0)
    _add_sequences(tables, sampler)
    for values in (drafter.cache.keys, drafter.cache.values, drafter.last_states):
        values.copy_(torch.randn(values.shape, generator=random))
    rope = RopeTable(config.rope, tables.max_length, tables.device)
    for tree_config in _TREES:
        req_indexes = torch.randperm(len(_SAMPLING), generator=random)
        seqs = tables.read(req_indexes, tables.max_length, tree_config.num_lookahead_slots)
        trees = drafter.propose(seqs, tree_config)
        nodes = trees.depths, trees.paths
        metadata = tables.tree_metadata(seqs, *nodes, tree_config, rope, seqs.root_positions)
        for each in (seqs, trees, metadata, metadata.attention):
            yield from (item for item in vars(each).items() if isinstance(item[1], Tensor))

        logits = torch.randn(*trees.depths.shape, config.vocab_size, generator=random)
        logits[torch.arange(len(logits))[:, None], trees.parents, trees.token_ids] += 15
        if tree_config is _TREES[-1]:
            logits[0, 0, 5], logits[1, 0], logits[2, -1, 0] = torch.nan, -torch.inf, torch.inf
        output = verifier.verify(logits.flatten(0, 1), seqs, trees, SamplingFlags(), None)
        yield from zip(output._fields[:3], output, strict=False)
        yield "new tokens", output.token_ids


def _add_sequences(tables: RequestTables, sampler: Sampler) -> None:
    """The last one is near its token limit, which cuts its trees short."""
    none = np.zeros(0, np.int64)
    for index, sampling in enumerate(_SAMPLING):
        tokens = np.arange(13 + index)
        asked = request("", Prompt(tokens.tolist()), 1, **sampling)
        settings = SamplerSettings.from_request(asked, index, tokens, none, none, none.astype("f"))
        max_length = len(tokens) + (8 if sampling is _SAMPLING[-1] else 40)
        tables.add_requests([NewRequest(index, tokens, 10, max_length, -index, settings)])
        sampler.add_requests({index: settings})
        pages = range(index, tables.dummy_page, len(_SAMPLING))
        tables.add_pages([(index, place, page) for place, page in enumerate(pages)])
