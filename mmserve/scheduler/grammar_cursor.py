"""One sequence's position in its grammar. It is the only host state that sampling changes."""

from collections import deque
from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mmserve.finish import Finisher, GrammarState

Bitmask = NDArray[np.int32]  # Token t is bit t % 32 of word t // 32.
DraftPath = tuple[int, ...]  # the tokens on a path down a draft tree, without the root


class GrammarMatcher(Protocol):
    """What is needed of `grammar.matcher.Matcher`, which this layer may not import."""

    def bitmask(
        self, stop_ids: Collection[int], banned: Collection[int], drafts: DraftPath, /
    ) -> Bitmask: ...

    def explore(self, paths: Collection[DraftPath], /) -> list[DraftPath]: ...

    def rules_out(self, token_id: int, /) -> bool: ...

    def advance(self, token_id: int, /) -> GrammarState: ...

    def take_seconds(self) -> float: ...


class GrammarCursor:
    """The runner accepts tokens as it samples them, so the cursor runs ahead of its sequence.

    The sequence catches up when the step's outputs are processed, and pops the grammar's state
    after each token. The cursor only reads the finisher, for its stop tokens and whether it ended.
    """

    def __init__(self, matcher: GrammarMatcher, finisher: Finisher) -> None:
        self._matcher, self._finisher = matcher, finisher
        self._states: deque[GrammarState] = deque()  # after each token that is not yet appended
        self._deferred: int | None = None  # an accepted token that the matcher has yet to see

    def is_active(self) -> bool:
        """Whether the sequence can take another token."""
        self._catch_up()
        has_ended = self._states and self._states[-1] != "open"
        return not has_ended and not self._finisher.reason

    def allowed_paths(self, paths: Collection[DraftPath]) -> list[DraftPath]:
        """The empty path, and those of `paths` that the grammar allows."""
        return self._matcher.explore(paths)

    def bitmask(self, path: DraftPath = ()) -> Bitmask:
        """The tokens that may come next, or after one of the `allowed_paths`."""
        banned = self._finisher.banned(ahead=len(self._states) + len(path))
        return self._matcher.bitmask(self._finisher.stop_ids, banned, path)

    def rejects(self, token_id: int) -> bool:
        """Whether the mask allowed this token by mistake. If so, the next mask will not."""
        return self._matcher.rules_out(token_id)

    def accept(self, token_id: int) -> None:
        """Advancing makes the next mask, so it is put off until a GPU is busy with a step."""
        self._catch_up()
        self._deferred = token_id

    def pop_state(self) -> GrammarState:
        """The state after the oldest accepted token that the sequence has not appended yet."""
        self._catch_up()
        return self._states.popleft()

    def take_seconds(self) -> float:
        """The processor time that the masks have taken since the last call."""
        return self._matcher.take_seconds()

    def _catch_up(self) -> None:
        if self._deferred is not None:
            self._states.append(self._matcher.advance(self._deferred))
            self._deferred = None
