"""Media whose size in tokens is known before it is decoded, so that a prompt can be refused."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmserve.request import MediaSpan
from mmserve.vision.preprocess import PreparedImage


@dataclass(frozen=True)
class PendingMedia:
    num_tokens: int  # A lower bound.
    num_bytes: int  # About what its resized pixels take.
    load: Callable[[], Sequence[PreparedImage]]  # One for each of its placeholders.
    needs_decoder: bool = False  # True for a video or a PDF that is not cached.

    @classmethod
    def of_cached(cls, prepared: Sequence[PreparedImage]) -> "PendingMedia":
        num_tokens = sum(one.num_tokens for one in prepared)
        return cls(num_tokens, sum(one.num_bytes for one in prepared), lambda: prepared)


def salted(image: PreparedImage, salt: bytes) -> PreparedImage:
    """Mixes the cache salt into the digests, which key the engine's encoder cache."""
    if not salt:
        return image
    spans = [replace(s, digest=hashlib.sha256(salt + s.digest).digest()) for s in image.spans]
    return replace(image, spans=spans)


def without_pixels(span: MediaSpan) -> MediaSpan:
    """For a prompt whose tokens are only counted."""
    return replace(span, pixels=np.empty(0, np.uint8))
