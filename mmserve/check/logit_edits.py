"""Random penalties and masks. The tests use them too."""

import torch
from torch import Tensor

from mmserve.kernels.interface import ONE_USE, Penalties
from mmserve.sampling.sampler import bitmask_words

_SEQUENCES = 3


def random_penalties(device: torch.device, rows: int, vocab: int, depth: int) -> Penalties:
    values = (
        torch.randint(3 * ONE_USE, (_SEQUENCES, vocab), dtype=torch.int32),
        torch.randn(_SEQUENCES, vocab),
        torch.randint(_SEQUENCES, (rows,)),
        torch.rand(rows) + 0.5,
        torch.randn(rows),
        torch.randn(rows),
        torch.randint(2, (rows,), dtype=torch.int32),
        torch.randint(-1, 4, (rows, depth)),  # few tokens, so that a path repeats some
    )
    return Penalties(*(tensor.to(device) for tensor in values))


def random_bitmask(device: torch.device, rows: int, vocab: int) -> Tensor:
    shape = rows, bitmask_words(vocab)
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)
