"""Holds requests back from the scheduler while their grammars load on other threads."""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mmserve.grammar.loader import Loaded, MatcherLoader
from mmserve.request import Grammar
from mmserve.scheduler.sequence import SequenceGroup

logger = logging.getLogger("mmserve")

_WAIT_SECONDS = 0.005  # A request that arrives during the wait is delayed by this much at most.


class GrammarQueue:
    def __init__(self, loader: MatcherLoader) -> None:
        self._loader = loader
        self._waiting: dict[Future[Loaded], list[SequenceGroup]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, grammar: Grammar, groups: list[SequenceGroup]) -> None:
        self._waiting.setdefault(self._loader.load(grammar), []).extend(groups)

    def wait(self) -> None:
        """Wait briefly for any grammar, so that an engine with nothing else to do does not spin."""
        wait(self._waiting, _WAIT_SECONDS, FIRST_COMPLETED)

    def pop_finished(
        self, is_aborted: Callable[[SequenceGroup], bool]
    ) -> tuple[list[SequenceGroup], list[SequenceGroup]]:
        """Returns the groups whose grammar is ready, and those whose grammar failed to load."""
        ready, failed = [], []
        for future, groups in list(self._waiting.items()):
            groups = [group for group in groups if not is_aborted(group)]
            if groups and not future.done():
                continue
            del self._waiting[future]
            if not groups:
                future.cancel()
            elif error := future.exception():
                logger.error("a grammar failed to load: %s", type(error).__name__)
                failed += groups
            else:
                for group in groups:
                    group.shared.new_matcher = future.result().new_matcher
                ready += groups
        return ready, failed
