"""The token counts of one HTTP request, for its answer's usage and for its log line."""

from collections.abc import Sequence

from mmserve.request import Delta, Request


class TokenCounts:
    """Summed over its prompts and choices, so far."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.prompt = sum(len(request.prompt.token_ids) for request in requests)
        self.completion = self.cached = 0
        self.steps = self.accepted_drafts = self.rejected_drafts = 0

    def add(self, delta: Delta) -> None:
        self.completion += len(delta.tokens)
        if delta.usage:
            self.steps += delta.usage.steps
            self.accepted_drafts += delta.usage.accepted_draft_tokens
            self.rejected_drafts += delta.usage.rejected_draft_tokens
            if delta.index == 0:  # A prompt counts once, however many choices share it.
                self.cached += delta.usage.cached_tokens
