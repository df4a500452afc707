"""A benchmark's PDFs."""

import random
from dataclasses import dataclass

from .sources import Source, unchanged_url


@dataclass(frozen=True)
class Pdf:
    source: Source
    place: str  # for errors

    def url(self, tint_rng: random.Random | None) -> str:
        """It is never tinted, because a rewritten PDF may not cost the same to render."""
        return unchanged_url(self.source, "application/pdf", self.place)
