"""The sampler that the kernel interface documents, in NumPy and float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def noise_key(rng_key: int, output_index: int) -> int:
    key = (rng_key + output_index * 0x9E3779B97F4A7C15) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    return key ^ key >> 31


def fmix32(h: NDArray[np.uint32]) -> NDArray[np.uint32]:
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(h ^ h >> 16, np.uint32)


def token_hash(rng_key: int, output_index: int, token_ids: ArrayLike) -> NDArray[np.uint32]:
    high, low = map(np.uint32, divmod(noise_key(rng_key, output_index), 2**32))
    return fmix32(fmix32(np.asarray(token_ids, np.uint32) ^ low) + high)


def gumbel(rng_key: int, output_index: int, token_ids: ArrayLike) -> NDArray[np.float64]:
    uniform = (
        (token_hash(rng_key, output_index, token_ids) >> 9).astype(np.float64) + 0.5
    ) * 2.0**-23
    return -np.log(-np.log(uniform))


def kept_tokens(
    scaled: NDArray[np.float64], top_k: int, top_p: float, min_p: float
) -> NDArray[np.bool_]:
    descending = np.sort(scaled)[::-1]
    kept: NDArray[np.bool_] = scaled >= descending[min(top_k or len(scaled), len(scaled)) - 1]
    if top_p < 1:
        mass = np.cumsum(np.exp(descending[: kept.sum()] - descending[0]))
        kept &= scaled >= descending[np.searchsorted(mass, top_p * mass[-1])]
    kept &= np.exp(scaled - descending[0]) >= min_p
    return kept


def sample(
    logits: NDArray[np.float64],
    temperature: float,
    rng_key: int,
    output_index: int,
    top_k: int,
    top_p: float,
    min_p: float,
) -> int:
    if temperature == 0:
        return int(np.argmax(logits))
    scaled = logits / temperature
    perturbed = scaled + gumbel(rng_key, output_index, np.arange(len(logits)))
    return int(np.argmax(np.where(kept_tokens(scaled, top_k, top_p, min_p), perturbed, -np.inf)))
