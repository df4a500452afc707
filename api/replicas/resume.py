"""Runs a request again when its replica dies, and passes on only what is new.

This works on the engine's deltas, below the OpenAI formats. So an answer's id, its reasoning and
tool calls, its offsets and its usage never learn of the second run.
"""

import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from mmserve.request import Delta, EngineError, Event, Failure, Request, RequestError

logger = logging.getLogger("mmserve")

# A request may be what kills its replicas, so it does not get to try them all for ever.
MAX_RUNS = 3

Run = Callable[[Request], AsyncGenerator[list[Delta], None]]


class ReplicaLost(Exception):
    """A run's replica died or cannot be reached."""


class _Choice:
    """What has been passed on, and how far the current run has come."""

    def __init__(self) -> None:
        self.has_ended = False
        self._token_ids: list[int] = []
        self._num_characters = 0
        self.rewind()

    def rewind(self) -> None:
        self._token_at = self._character_at = 0

    def news_in(self, delta: Delta) -> Delta | None:
        """Runs group their tokens differently, so the old part can end within a delta."""
        if self.has_ended:
            return None
        ids, at = [token.id for token in delta.tokens], self._token_at
        old_ids = self._token_ids[at : at + len(ids)]
        ends_early = delta.finish_reason in ("stop", "length") and (
            at + len(ids) < len(self._token_ids)
        )
        if ids[: len(old_ids)] != old_ids or ends_early:
            raise EngineError("a replica died, and the next gave another answer: are they alike?")
        is_repeating = at < len(self._token_ids)
        tokens = delta.tokens[len(old_ids) :]
        text = delta.text[self._num_characters - self._character_at :]
        self._token_at += len(ids)
        self._character_at += len(delta.text)
        self._token_ids += ids[len(old_ids) :]
        self._num_characters += len(text)
        self.has_ended = delta.finish_reason is not None
        if is_repeating and not (tokens or text or self.has_ended):
            return None
        return replace(delta, text=text, tokens=tokens)


class ResumableRequest:
    """Ends exactly once, as on one engine: by each choice's last Delta, or by a Failure."""

    def __init__(self, request: Request, on_event: Callable[[Event], None]) -> None:
        self._request = request
        self._on_event = on_event
        self._choices: dict[int, _Choice] = defaultdict(_Choice)  # those that have begun
        self._num_open = request.params.n

    async def answer(self, run: Run) -> None:
        try:
            for _ in range(MAX_RUNS):
                try:
                    return await self._follow(run)
                except ReplicaLost:
                    logger.warning("A request lost its replica")
                    for choice in self._choices.values():
                        choice.rewind()
            self._fail(f"{MAX_RUNS} replicas died while they ran this request")
        except RequestError as error:
            self.abort(str(error))
        except EngineError as error:
            self._fail(str(error))
        except Exception:
            logger.exception("a request failed on its way to a replica")
            self._fail("the server failed; its log has the cause")

    def abort(self, problem: str = "") -> None:
        """Ends the choices that are still open."""
        if not self._num_open:
            return
        self._num_open, unbegun = 0, max(self._choices, default=-1) + 1
        counts = {index: 1 for index in range(unbegun) if not self._choices[index].has_ended}
        if unbegun < self._request.params.n:
            counts[unbegun] = self._request.params.n - unbegun
        for index, count in counts.items():
            self._on_event(Delta(self._request.id, index, "", [], "abort", None, problem, count))

    async def _follow(self, run: Run) -> None:
        async with aclosing(run(self._request)) as batches:
            async for deltas in batches:
                for delta in deltas:
                    if delta.finish_reason == "abort":  # which is an error for the whole request
                        return self.abort(delta.problem)
                    if news := self._choices[delta.index].news_in(delta):
                        self._num_open -= news.num_finished
                        self._on_event(replace(news, request_id=self._request.id))
                if not self._num_open:
                    return None
        raise ReplicaLost

    def _fail(self, message: str) -> None:
        self._num_open = 0
        self._on_event(Failure(self._request.id, message))
