"""When a sequence reached each phase, for the times in its usage."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Timeline:
    arrival: float
    first_step: float | None = None
    first_token: float | None = None
    # For each step that encoded its images: the encoder's seconds, and this sequence's share.
    # A GPU's time is known only later, so it is a function.
    encodings: list[tuple[Callable[[], float], float]] = field(default_factory=list)

    def seconds(self) -> dict[str, float]:
        """The fields of Usage, for a sequence that ends now. A phase that never began takes 0."""
        end = time.perf_counter()
        first_step, first_token = self.first_step or end, self.first_token or end
        return {
            "queue_seconds": first_step - self.arrival,
            "prefill_seconds": first_token - first_step,
            "decode_seconds": end - first_token,
            "encode_seconds": sum((seconds() * share for seconds, share in self.encodings), 0.0),
        }
