"""What the log, the metrics and the traces know of one HTTP request. It holds no content."""

import time
from dataclasses import dataclass, field

from starlette.types import Scope


@dataclass
class RequestRecord:
    arrival: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope.setdefault("mmserve.record", RequestRecord())
        return record
