"""Checks the kernels that work on rows of logits."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mmserve.check import noise, reference
from mmserve.check.compare import require_close, require_independent_rows, require_same_bits
from mmserve.check.logit_edits import random_bitmask, random_penalties
from mmserve.check.pool import int32, normal
from mmserve.check.reference import float64
from mmserve.check.report import Mismatch, Report
from mmserve.check.scale import LOADS, SCALES
from mmserve.kernels.interface import Filters, Kernels, Noise

# temperature, top_k, top_p and min_p
_SAMPLING = [(0.0, 0, 1.0, 0.0), (0.7, 0, 1.0, 0.0), (2.0, 20, 1.0, 0.0), (1.5, 0, 0.3, 0.0)]
_SAMPLING += [(2.0, 0, 1.0, 0.4), (3.0, 30, 0.6, 0.1)]


def check_sampling_kernels(report: Report, kernels: Kernels, vocab: int) -> None:
    for test in (_apply_penalties, _apply_bitmask, _sample, _perturb, _log_sum_exp, _top_k):
        report.check(test.__name__.lstrip("_"), test, kernels, vocab)


def _logits(kernels: Kernels, vocab: int) -> Tensor:
    rows = min(SCALES[kernels.device.type].rows, max(LOADS) + 4)
    return normal(kernels, rows, vocab, dtype=torch.float32) * 2


def _sampling_columns(kernels: Kernels, rows: int) -> list[Tensor]:
    """The tensors of `Noise`, then those of `Filters`."""
    settings = torch.tensor(_SAMPLING)[torch.arange(rows) % len(_SAMPLING)]
    temperatures, top_k, top_p, min_p = settings.T.contiguous()
    rng_keys, output_indexes = torch.randint(-(2**62), 2**62, (rows,)), torch.arange(rows).int()
    columns = temperatures, rng_keys, output_indexes, top_k.int(), top_p, min_p
    return [column.to(kernels.device, copy=True) for column in columns]


def _apply_penalties(kernels: Kernels, vocab: int) -> str:
    logits = _logits(kernels, vocab)
    penalties = random_penalties(kernels.device, len(logits), vocab, depth=3)
    names = [name for name in vars(penalties) if name not in ("token_states", "biases")]

    def penalise(logits: Tensor, *columns: Tensor) -> Tensor:
        own = dict(zip(names, columns, strict=True))
        return kernels.apply_penalties(logits, replace(penalties, **own))

    sameness = require_independent_rows(penalise, logits, *(vars(penalties)[n] for n in names))
    expected = reference.penalised(logits, penalties)
    actual = kernels.apply_penalties(logits, penalties)
    # Banned tokens are compared as a finite value that no other has.
    return f"{require_close(actual.clamp(min=-1e4), expected.clamp(min=-1e4))}; {sameness}"


def _apply_bitmask(kernels: Kernels, vocab: int) -> str:
    logits = _logits(kernels, vocab)
    bitmask = random_bitmask(kernels.device, len(logits), vocab)

    def mask(logits: Tensor, bitmask: Tensor) -> Tensor:
        rows = torch.arange(len(logits), device=logits.device)
        return kernels.apply_bitmask(logits, rows, bitmask)

    sameness = require_independent_rows(mask, logits, bitmask)
    rows = torch.randperm(len(logits))[:16].to(kernels.device)
    expected = reference.masked(logits, rows, bitmask[:16]).float()
    actual = kernels.apply_bitmask(logits, rows, bitmask[:16])
    require_same_bits(actual.cpu(), expected, "from the reference's")
    return f"as the reference; {sameness}"


def _sample(kernels: Kernels, vocab: int) -> str:
    def sample(logits: Tensor, *columns: Tensor) -> Tensor:
        return kernels.sample(logits, Noise(*columns[:3]), Filters(*columns[3:]))

    logits = _logits(kernels, vocab)
    logits[:, 1::3] = -torch.inf
    columns, count = _sampling_columns(kernels, len(logits)), 4 * len(_SAMPLING)
    tokens, settings = sample(logits, *columns).tolist(), [column.tolist() for column in columns]
    for row in range(count):
        expected = noise.sample(float64(logits[row]).numpy(), *(each[row] for each in settings))
        if tokens[row] != expected:
            raise Mismatch(f"row {row} gave token {tokens[row]}, not {expected}")
    return f"{count} tokens agree; {require_independent_rows(sample, logits, *columns)}"


def _perturb(kernels: Kernels, vocab: int) -> str:
    def perturb(logits: Tensor, *columns: Tensor) -> Tensor:
        return kernels.perturb(logits, Noise(*columns), on_device)

    token_ids = torch.randperm(vocab)[:32000]  # as many as a draft head has
    logits, on_device = _logits(kernels, len(token_ids)), int32(kernels, token_ids)
    columns = _sampling_columns(kernels, len(logits))[:3]
    expected = float64(logits).numpy()
    for row, temperature, rng_key, output_index in zip(
        expected, *(column.tolist() for column in columns), strict=True
    ):
        if temperature:
            np.add(
                row / temperature, noise.gumbel(rng_key, output_index, token_ids.numpy()), out=row
            )
    closeness = require_close(perturb(logits, *columns), torch.from_numpy(expected))
    return f"{closeness}; {require_independent_rows(perturb, logits, *columns)}"


def _log_sum_exp(kernels: Kernels, vocab: int) -> str:
    logits = _logits(kernels, vocab)
    logits[1] += 500
    closeness = require_close(kernels.log_sum_exp(logits)[:16], float64(logits[:16]).logsumexp(-1))
    return f"{closeness}; {require_independent_rows(kernels.log_sum_exp, logits)}"


def _top_k(kernels: Kernels, vocab: int) -> str:
    logits, k = _logits(kernels, vocab), 8
    logits[1] = logits[1].round()  # many ties
    expected = float64(logits[:16]).sort(dim=-1, descending=True, stable=True).indices[:, :k]
    if not torch.equal(kernels.top_k(logits, k)[:16].cpu(), expected):
        raise Mismatch("the ids are not those of a stable sort")
    return f"as a stable sort; {require_independent_rows(lambda x: kernels.top_k(x, k), logits)}"
