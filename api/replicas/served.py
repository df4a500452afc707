"""Says exactly what a replica must answer with. Every attempt at a request carries this."""

from collections.abc import Awaitable
from dataclasses import dataclass

from mmserve.adapter import Adapter
from mmserve.engine.commands import StageWeights


@dataclass(frozen=True)
class ServedWeights:
    version: int  # the number of reloads
    source: StageWeights
    digest: str  # of the files, since a folder can be overwritten. Empty if no reload is possible.


@dataclass(frozen=True)
class SharedAdapter:
    # Its name in the replicas' engines. It follows the contents, unlike the clients' name.
    key: str
    contents: Awaitable[Adapter]  # in Ray's object store, for a replica that does not have it yet


@dataclass(frozen=True)
class Staged:
    """One replica's result of staging new weights."""

    digest: str = ""
    problem: str = ""
