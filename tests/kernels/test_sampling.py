"""The sampler, its noise and the other reductions over the vocabulary."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

from mmserve.check import noise as kernel_noise
from mmserve.kernels.interface import Filters, Noise
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    float64,
    int32,
    normal,
)

INF = math.inf
LONG = 8200  # past one tile of every back end, and no multiple of a vector


class Row(NamedTuple):
    temperature: float = 1.0
    rng_key: int = 0
    output_index: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def columns_of(kernels, rows):
    """The tensors of `Noise`, then those of `Filters`."""
    dtypes = torch.float32, torch.int64, torch.int32, torch.int32, torch.float32, torch.float32
    return [
        torch.tensor(column, dtype=dtype, device=kernels.device)
        for column, dtype in zip(zip(*rows, strict=True), dtypes, strict=True)
    ]


def sample(kernels, logits, rows):
    columns = columns_of(kernels, rows)
    tokens = kernels.sample(logits.to(kernels.device), Noise(*columns[:3]), Filters(*columns[3:]))
    assert tokens.dtype == torch.int64
    return tokens.tolist()


def perturb(kernels, logits, rows, token_ids):
    noise = Noise(*columns_of(kernels, rows)[:3])
    return kernels.perturb(logits.to(kernels.device), noise, int32(kernels, token_ids))


def random_logits(kernels, rows, vocab):
    return normal(kernels, rows, vocab, dtype=torch.float32) * 2


def rng_key_favouring(token, vocab, margin):
    """An RNG key whose noise lifts `token` above every other by `margin`."""
    for rng_key in range(10**6):
        noise = kernel_noise.gumbel(rng_key, 0, np.arange(vocab))
        if noise[token] - np.delete(noise, token).max() > margin:
            return rng_key
    raise AssertionError("no such RNG key")


def test_perturb_adds_the_documented_noise(kernels):
    rows = [Row(1.0, 0, 0), Row(0.5, -1, 7), Row(2.0, 2**63 - 1, 2**31 - 1), Row(0.7, -(2**63), 1)]
    token_ids = [0, 2**31 - 1, *torch.randperm(152_000)[:1100].tolist()]
    logits = random_logits(kernels, len(rows), len(token_ids))
    noise = np.stack(
        [kernel_noise.gumbel(row.rng_key, row.output_index, token_ids) for row in rows]
    )
    temperatures = torch.tensor([[row.temperature] for row in rows], dtype=torch.float64)
    expected = float64(logits) / temperatures + torch.from_numpy(noise)
    assert_close(perturb(kernels, logits, rows, token_ids), expected)


def test_the_noise_is_finite_and_exact_at_both_ends_of_the_hash(kernels):
    # Found by search: the greatest and the least uniform that the hash can give.
    token_ids = [1176043, 13378694]
    assert (kernel_noise.token_hash(1, 0, token_ids) >> 9).tolist() == [2**23 - 1, 0]
    expected = torch.tensor([[1 - 2.0**-24, 2.0**-24]], dtype=torch.float64).log().neg().log().neg()
    assert_close(perturb(kernels, torch.zeros(1, 2), [Row(rng_key=1)], token_ids), expected)


def test_perturb_leaves_greedy_rows_and_banned_tokens_alone(kernels):
    logits = random_logits(kernels, 2, 30)
    logits[:, 3] = -INF
    perturbed = perturb(kernels, logits, [Row(temperature=0), Row()], range(30))
    assert_same_bits(perturbed[0], logits[0])
    assert perturbed[1, 3] == -INF


def test_sample_is_the_argmax_of_perturb_to_the_bit(kernels):
    # Logits that cancel the noise, so that rounding alone decides.
    rows = [Row(0.7, rng_key, 3) for rng_key in range(10)]
    logits = (5 - perturb(kernels, torch.zeros(10, 300), rows, range(300))) * 0.7
    expected = perturb(kernels, logits, rows, range(300)).cpu().numpy().argmax(axis=1)
    assert sample(kernels, logits, rows) == expected.tolist()


@pytest.mark.parametrize("vocab", [1, 50, LONG])
def test_sample_matches_float64(kernels, vocab):
    settings = [
        Row(temperature=0, top_k=5, top_p=0.5),
        Row(temperature=0.3),
        Row(temperature=1.7),
        Row(temperature=2, top_k=4),
        Row(temperature=2, top_k=2**31 - 1),
        Row(temperature=1.5, top_p=0.3),
        Row(temperature=2, min_p=0.4),
        Row(temperature=3, top_k=30, top_p=0.6, min_p=0.1),
    ]
    rows = [row._replace(rng_key=-(7**i), output_index=i) for i, row in enumerate(settings)]
    logits = random_logits(kernels, len(rows), vocab)
    logits[:, 1::3] = -INF
    logits[::2] -= 30
    expected = [kernel_noise.sample(float64(logits)[i].numpy(), *row) for i, row in enumerate(rows)]
    assert sample(kernels, logits, rows) == expected


PROBABILITIES = [0.15, 0.25, 0.1, 0.05, 0.3, 0.15]  # by token id
BEST_FIRST = [4, 1, 0, 5, 2, 3]
FAVOURING = {token: rng_key_favouring(token, 6, margin=4) for token in range(6)}


@pytest.mark.parametrize(
    ("row", "num_kept"),
    [
        (Row(), 6),
        (Row(top_k=1), 1),
        (Row(top_k=2), 2),
        (Row(top_k=3), 4),  # a tie stays together
        (Row(top_k=5), 5),
        (Row(top_p=0.0), 1),
        (Row(top_p=0.549), 2),
        (Row(top_p=0.551), 4),
        (Row(top_p=0.96), 6),
        (Row(top_k=2, top_p=0.5), 1),  # a share of what top_k left: 0.3 / 0.55
        (Row(temperature=0.5, top_p=0.7), 2),  # after the temperature: (0.09 + 0.0625) / 0.21
        (Row(min_p=1.0), 1),
        (Row(min_p=0.51), 2),
        (Row(min_p=0.49), 4),
        (Row(temperature=0.5, min_p=0.49), 2),
        (Row(top_p=0.5, min_p=0.6), 2),  # min_p first would leave top_p only one
    ],
    ids=str,
)
def test_filters_keep_exactly_the_documented_tokens(kernels, row, num_kept):
    # Under an RNG key that favours it, a token is sampled if and only if it is kept.
    last_kept, first_dropped = BEST_FIRST[num_kept - 1], BEST_FIRST[num_kept : num_kept + 1]
    rows = [row._replace(rng_key=FAVOURING[token]) for token in (last_kept, *first_dropped)]
    # The shift puts the logits on both sides of zero.
    logits = (torch.tensor(PROBABILITIES).log() + 1.5).repeat(len(rows), 1)
    tokens = sample(kernels, logits, rows)
    assert tokens[0] == last_kept
    assert set(tokens) <= set(BEST_FIRST[:num_kept])


@pytest.mark.parametrize(
    "row", [Row(top_k=40), Row(top_p=0.02), Row(top_k=3000, top_p=0.5)], ids=str
)
def test_filters_on_a_flat_distribution(kernels, row):
    """The kept tokens lie all over the vocabulary, and the winner among all is seldom one."""
    rows = [row._replace(rng_key=rng_key) for rng_key in range(2)]
    logits = random_logits(kernels, len(rows), LONG) / 8
    expected = [
        kernel_noise.sample(x.cpu().double().numpy(), *rows[i]) for i, x in enumerate(logits)
    ]
    assert sample(kernels, logits, rows) == expected


def test_logits_that_rise_as_the_noise_falls(kernels):
    """Whichever tokens top_p drops, the worst one left wins."""
    row, noise = Row(top_p=0.1), kernel_noise.gumbel(0, 0, np.arange(2000))
    logits = torch.from_numpy(-noise / 2).float()
    expected = kernel_noise.sample(logits.double().numpy(), *row)
    assert sample(kernels, logits[None], [row]) == [expected]


def test_top_k_tells_neighbouring_floats_apart(kernels):
    logits = torch.zeros(2, 6)
    logits[:, [1, 2]] = torch.tensor([1.0, 1.0 + 2**-23])
    rows = [Row(rng_key=FAVOURING[1], top_k=top_k) for top_k in (1, 2)]
    assert sample(kernels, logits, rows) == [2, 1]


def test_ties_go_to_the_lowest_id(kernels):
    logits = torch.full((4, LONG), -5.0)
    logits[0, [4099, 8199, 4100]] = 3.0
    logits[1, [9, 8194]] = torch.tensor([-0.0, 0.0])
    logits[3, [8195, 70, 4000]] = 2.0**40  # too large for the noise to change
    rows = [Row(temperature=0)] * 3 + [Row()]
    assert sample(kernels, logits, rows) == [4099, 9, 0, 70]


def test_banned_tokens_are_never_sampled(kernels):
    rows = [Row(temperature=0), Row(), Row(top_k=5), Row(top_p=0.9), Row(min_p=0.1)]
    logits = torch.full((len(rows), 300), -INF)
    logits[:, 298] = -1e30
    assert sample(kernels, logits, rows) == [298] * len(rows)


@pytest.mark.parametrize("poison", [math.nan, -INF, INF])
def test_a_broken_row_gives_a_valid_id_and_spares_its_neighbour(kernels, poison):
    filtered = Row(top_k=5, top_p=0.9, min_p=0.1)
    logits = torch.full((5, 37), poison)
    logits[3, ::2], logits[4] = 1.0, torch.randn(37)
    tokens = sample(kernels, logits, [Row(temperature=0), Row(), filtered, filtered, filtered])
    assert all(0 <= token < 37 for token in tokens)
    assert tokens[4] == kernel_noise.sample(float64(logits[4]).numpy(), *filtered)


@pytest.mark.parametrize("vocab", [1, 37, LONG])
def test_log_sum_exp_matches_float64(kernels, vocab):
    logits = random_logits(kernels, 4, vocab)
    logits[1] += 500
    logits[2] -= 500
    logits[3, :-1] = -INF
    result = kernels.log_sum_exp(logits)
    assert result.dtype == torch.float32
    assert_close(result, float64(logits).logsumexp(-1))


@pytest.mark.parametrize(("vocab", "k"), [(5, 5), (37, 1), (300, 20), (LONG, 4)])
def test_top_k_matches_a_stable_sort(kernels, vocab, k):
    logits = random_logits(kernels, 4, vocab)
    logits[1] = logits[1].round()  # many ties, and zeros of both signs
    logits[2] = -logits[2].abs().round()
    logits[3, :-2] = -INF  # fewer than k are finite
    expected = logits.cpu().sort(dim=-1, descending=True, stable=True).indices[:, :k]
    assert_same_bits(kernels.top_k(logits, k).cpu(), expected.contiguous())


def test_top_k_of_nan_gives_valid_ids(kernels):
    ids = kernels.top_k(torch.full((1, 37), math.nan, device=kernels.device), 3)
    assert ((ids >= 0) & (ids < 37)).all()


def test_rows_are_independent(kernels):
    rows = [Row(0.5 * (i % 4), i, 2 * i) for i in range(10)]
    rows[5], rows[6] = rows[5]._replace(top_k=9, min_p=0.05), rows[6]._replace(top_p=0.8)
    logits, columns = random_logits(kernels, 10, 1001), columns_of(kernels, rows)
    token_ids = int32(kernels, range(1001))

    def sample_rows(logits, *columns):
        return kernels.sample(logits, Noise(*columns[:3]), Filters(*columns[3:]))

    def perturb_rows(logits, *columns):
        return kernels.perturb(logits, Noise(*columns), token_ids)

    assert_rows_are_independent(kernels, sample_rows, logits, *columns)
    assert_rows_are_independent(kernels, perturb_rows, logits, *columns[:3])
    assert_rows_are_independent(kernels, lambda logits: kernels.top_k(logits, 2), logits)
    assert_rows_are_independent(kernels, kernels.log_sum_exp, random_logits(kernels, 10, LONG + 1))
