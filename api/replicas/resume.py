"""Retries a request when its replica dies, and forwards only what the client does not yet have.

This works on the engine's deltas, below the OpenAI formats. So an answer's id, its reasoning and
tool calls, its offsets and its usage are unaffected by the retry.
"""

import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from mmserve.request import Delta, Event, Failure, Request
from mmserve.request_errors import EngineError, RequestError

logger = logging.getLogger("mmserve")

# Attempts are limited because the request itself may be what kills the replicas.
MAX_ATTEMPTS = 3

Run = Callable[[Request], AsyncGenerator[list[Delta], None]]


class ReplicaLost(Exception):
    """An attempt's replica died or cannot be reached."""


class _Choice:
    """Tracks what the client already has, and how far the current attempt has got."""

    def __init__(self) -> None:
        self.has_ended = False
        self._token_ids: list[int] = []
        self._num_characters = 0
        self.rewind()

    def rewind(self) -> None:
        self._token_offset = self._text_offset = 0

    def unsent_part(self, delta: Delta) -> Delta | None:
        """Attempts group their tokens differently, so the sent part can end within a delta."""
        if self.has_ended:
            return None
        ids, start = [token.id for token in delta.tokens], self._token_offset
        old_ids = self._token_ids[start : start + len(ids)]
        ends_early = delta.finish_reason in ("stop", "length") and (
            start + len(ids) < len(self._token_ids)
        )
        if ids[: len(old_ids)] != old_ids or ends_early:
            raise EngineError("a replica died, and the next gave another answer: are they alike?")
        is_repeating = start < len(self._token_ids)
        tokens = delta.tokens[len(old_ids) :]
        text = delta.text[self._num_characters - self._text_offset :]
        self._token_offset += len(ids)
        self._text_offset += len(delta.text)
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
        self._choices: dict[int, _Choice] = defaultdict(_Choice)  # Those that have started.
        self._has_sent = False
        self.num_open = request.params.n

    async def answer(self, run: Run) -> None:
        try:
            for _ in range(MAX_ATTEMPTS):
                try:
                    return await self._attempt(run)
                except ReplicaLost:
                    logger.warning("A request lost its replica")
                    for choice in self._choices.values():
                        choice.rewind()
            self._fail(f"{MAX_ATTEMPTS} replicas died while they ran this request")
        except RequestError as error:
            self.abort(str(error))
        except EngineError as error:
            self._fail(str(error))
        except Exception:
            logger.exception("a request failed on its way to a replica")
            self._fail("the server failed; its log has the cause")

    def abort(self, problem: str = "") -> None:
        """Ends the choices that are still open."""
        if not self.num_open:
            return
        self.num_open, first_unstarted = 0, max(self._choices, default=-1) + 1
        counts = {
            index: 1 for index in range(first_unstarted) if not self._choices[index].has_ended
        }
        if first_unstarted < self._request.params.n:
            counts[first_unstarted] = self._request.params.n - first_unstarted
        for index, count in counts.items():
            self._on_event(Delta(self._request.id, index, "", [], "abort", None, problem, count))

    async def _attempt(self, run: Run) -> None:
        async with aclosing(run(self._request)) as batches:
            async for deltas in batches:
                for delta in deltas:
                    if delta.finish_reason == "abort":  # It fails the whole request.
                        return self.abort(delta.problem)
                    if unsent := self._choices[delta.index].unsent_part(delta):
                        self.num_open -= unsent.num_finished
                        # Each attempt's first delta has the prompt's logprobs.
                        scores = None if self._has_sent else unsent.prompt_logprobs
                        self._has_sent = True
                        self._on_event(
                            replace(unsent, request_id=self._request.id, prompt_logprobs=scores)
                        )
                if not self.num_open:
                    return None
        raise ReplicaLost

    def _fail(self, message: str) -> None:
        self.num_open = 0
        self._on_event(Failure(self._request.id, message))
