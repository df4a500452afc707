"""Cache-aware routing: which requests share a replica, and when load overrides that."""

import hashlib
from array import array
from collections.abc import Iterable

from mmserve.request import Request

# Longer than a template's preamble, but short enough that a growing conversation keeps its key.
KEY_TOKENS = 64
# How many more requests than the idlest replica one may hold and still be preferred.
SPARE_REQUESTS = 4
SPARE_SHARE = 0.25


def affinity_key(request: Request) -> str:
    """Hashes the first image if there is one, since it costs the most to recompute.

    Adapters share no cached prefixes, so each may have a replica of its own for the same start.
    """
    prompt = request.prompt
    start = prompt.images[0].digest if prompt.images else array("i", prompt.token_ids[:KEY_TOKENS])
    return hashlib.sha256(request.adapter.encode() + bytes(start)).hexdigest()


def is_overloaded(load: int, all_loads: Iterable[int]) -> bool:
    return load >= min(all_loads) * (1 + SPARE_SHARE) + SPARE_REQUESTS
