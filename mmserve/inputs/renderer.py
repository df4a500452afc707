"""Renders a conversation so that every message reaches the prompt, or refuses it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mmserve.inputs import rewrite
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Message, TextPart, append_text, media_in
from mmserve.inputs.rewrite import Rewrite
from mmserve.inputs.sentinels import SentinelCopy
from mmserve.inputs.template import (
    CALL_PROBE,
    PROBE_TOOL,
    PROBE_TOOL_NAME,
    ChatTemplate,
    RenderOptions,
    TemplateError,
)
from mmserve.request_errors import RequestError

# Marks the end of a continued message. As a lone surrogate, it is in no client's text.
_END = "\ud802"

# Renders some messages, or raises TemplateError.
_Attempt = Callable[[list[Message], RenderOptions], object]
# Rewrites, each with the probe conversations that it is meant to fix.
_Candidates = list[tuple[Rewrite, list[list[Message]]]]


class _Dropped(TemplateError):
    """The template left something out. `param` names it, if that is known."""

    def __init__(self, problem: str, param: str | None = None) -> None:
        super().__init__(problem)
        self.param = param


class ConversationRenderer:
    """Rewrites a conversation only if the template would refuse it or drop part of it."""

    def __init__(self, template: ChatTemplate, placeholders: Sequence[str]) -> None:
        self._template, self._placeholders = template, placeholders
        needed = self._needed_rewrites()
        last_resort: list[Rewrite] = [
            self._tools_as_text,
            rewrite.system_as_user,
            rewrite.join_text_parts,
        ]
        self._fallbacks: list[Sequence[Rewrite]] = (
            [needed, last_resort] if needed else [last_resort]
        )

    def render(
        self, messages: list[Message], options: RenderOptions, ctx: PreprocessContext
    ) -> str:
        rewrites = self._choose_rewrites(messages, options, ctx)
        attempt = partial(self._render, rewrites)
        ctx.check_cancelled()
        try:
            return attempt(messages, options)
        except TemplateError as error:
            raise _refusal(error, attempt, messages, options, ctx) from error

    def _choose_rewrites(
        self, messages: list[Message], options: RenderOptions, ctx: PreprocessContext
    ) -> Sequence[Rewrite]:
        failures = []
        for rewrites in [(), *self._fallbacks]:
            ctx.check_cancelled()
            try:
                self._check_renders_all(rewrites, messages, options)
                return rewrites
            except TemplateError as error:
                failures.append(
                    (error.with_traceback(None), partial(self._check_renders_all, rewrites))
                )
        # The last resort differs most from what the client sent, so report the error before it.
        raise _refusal(*failures[-2], messages, options, ctx)

    def _needed_rewrites(self) -> list[Rewrite]:
        """Probes the template at start-up, to find the rewrites that it needs."""
        system, user, assistant = (Message(role, "?") for role in ("system", "user", "assistant"))
        parts = (TextPart("?"), TextPart("?"))
        results = [
            [user, assistant, Message(role, "?")] for role in ("tool", "function", "ipython")
        ]
        of_content: _Candidates = [
            (rewrite.join_text_parts, [[Message("system", parts), user], [Message("user", parts)]]),
            (rewrite.strings_as_parts, [[system, user], [user, assistant, user]]),
        ]
        of_roles: _Candidates = [
            (rewrite.system_as_user, [[system, user]]),
            (rewrite.merge_leading_system, [[system, system, user]]),
            (rewrite.later_system_as_user, [[system, user, assistant, system, user]]),
            (rewrite.results_as_tool, results),
            (rewrite.text_before_calls, [[user, CALL_PROBE[1].with_content("?"), CALL_PROBE[2]]]),
            (self._tools_as_text, results),
        ]
        # Rewriting roles makes new content, so the rewrites of content come last.
        last = self._useful_rewrites(of_content, [])
        return self._useful_rewrites(of_roles, last) + last

    def _useful_rewrites(self, candidates: _Candidates, last: list[Rewrite]) -> list[Rewrite]:
        """Keeps each candidate that fixes one of its probes. `last` runs after the candidates."""
        kept: list[Rewrite] = []
        for candidate, probes in candidates:
            failing = [probe for probe in probes if not self._renders_all(kept + last, probe)]
            if any(self._renders_all([*kept, candidate, *last], probe) for probe in failing):
                kept.append(candidate)
        return kept

    def _tools_as_text(self, messages: list[Message]) -> list[Message]:
        return self._template.calls_as_text(rewrite.results_as_tool(messages))

    def _renders_all(self, rewrites: Sequence[Rewrite], messages: list[Message]) -> bool:
        try:
            self._check_renders_all(rewrites, messages, RenderOptions())
        except TemplateError:
            return False
        return True

    def _check_renders_all(
        self, rewrites: Sequence[Rewrite], messages: list[Message], options: RenderOptions
    ) -> None:
        copy, tools = SentinelCopy(messages), [PROBE_TOOL] if options.tools else []
        text = self._render(rewrites, copy.messages, replace(options, tools=tools))
        if (index := copy.first_missing(text)) is not None:
            raise _Dropped("it has no place for all of this message", f"messages[{index}]")
        if tools and PROBE_TOOL_NAME not in text:
            raise _Dropped("it has no place for them beside these messages", "tools")
        num_images = sum(len(media_in(message.content)) for message in messages)
        if (placed := sum(map(text.count, self._placeholders))) < num_images:
            raise _Dropped(
                f"of {num_images} image(s) and video(s) it placed {placed}; some templates take "
                "images only from the user"
            )

    def _render(
        self, rewrites: Sequence[Rewrite], messages: list[Message], options: RenderOptions
    ) -> str:
        name, final = f"messages[{len(messages) - 1}]", messages[-1]
        if options.continue_final_message:
            final = final.with_content(append_text(final.content, f"{_END} "))
            messages = [*messages[:-1], final]
        for step in rewrites:
            messages = step(messages)
        text = self._template.render(messages, options)
        if not options.continue_final_message:
            return text
        text, found, rest = text.rpartition(_END)
        if not found or _END in text:
            raise _Dropped("it does not show the message to continue exactly once", name)
        # The space after _END shows whether the template trims the message.
        return text if rest.startswith(" ") else text.rstrip()


def _refusal(
    error: TemplateError,
    attempt: _Attempt,
    messages: list[Message],
    options: RenderOptions,
    ctx: PreprocessContext,
) -> RequestError:
    """A template's error names no field, so this finds the message or option that causes it."""

    def fails(messages: list[Message], options: RenderOptions) -> bool:
        ctx.check_cancelled()
        try:
            attempt(messages, replace(options, continue_final_message=False))
        except TemplateError as other:
            return isinstance(other, _Dropped) if is_drop else str(other) == str(error)
        return False

    is_drop, hello = isinstance(error, _Dropped), [Message("user", "?")]
    if isinstance(error, _Dropped) and error.param:
        param = error.param
    elif not fails(hello, options):
        ends = range(1, len(messages))
        index = bisect_left(ends, True, key=lambda end: fails(messages[:end], options))
        param = f"messages[{index}]"
    elif fails(hello, replace(options, variables={})):
        param = "tools" if options.tools else "messages"
    else:
        others = {k: v for k, v in options.variables.items() if k != "reasoning_effort"}
        is_other = fails(hello, replace(options, variables=others))
        param = "chat_template_kwargs" if is_other else "reasoning_effort"
    return RequestError(f"the chat template refused {param}: {error}", param)
