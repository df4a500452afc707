"""Builds prompts with the chat template, the tokenizer and the media loader."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.inputs import reasoning
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Conversation, Message
from mmserve.inputs.length import LengthCheck
from mmserve.inputs.media import MediaLoader, RequestMedia, video_io_options
from mmserve.inputs.media_parts import Dialect
from mmserve.inputs.messages import MessageParser
from mmserve.inputs.placeholders import Placeholders
from mmserve.inputs.renderer import ConversationRenderer
from mmserve.inputs.surrogates import refuse_surrogates
from mmserve.inputs.template import ChatTemplate, RenderOptions, find_template
from mmserve.inputs.tokenizer import Tokenizer
from mmserve.inputs.tools import Functions, choose_tools, parse_functions
from mmserve.models.registry import find_text_family
from mmserve.reply_format import HERMES, Thinking, Tools
from mmserve.request import Prompt
from mmserve.request_errors import RequestError, context_exceeded, excerpt


class PromptBuilder:
    """Produces the same token ids and pixels as transformers' processor. It is thread-safe."""

    def __init__(
        self,
        config: ModelConfig,
        chat_template: str | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are other fields of EngineOptions, such as the limits on media."""
        settings = {
            "model": str(config.path),
            "mm_processor_kwargs": mm_processor_kwargs,
        } | settings
        self._config, options = config, EngineOptions(**settings)
        source = find_template(config, chat_template)
        allowed = [name.strip() for name in (options.allowed_special_tokens or "").split(",")]
        self._tokenizer = Tokenizer(config.path, [name for name in allowed if name])
        image_token = self.token_name(config.vision.image_token_id) if config.vision else None
        if image_token and image_token in allowed:
            raise ConfigError(
                f"allowed_special_tokens cannot name {image_token}, which stands for an image"
            )
        self._placeholders = Placeholders(config, self._tokenizer)
        self._template = self._renderer = self._media = None
        if source is not None:
            family = find_text_family(config.text_family)
            video_token = self._placeholders.video_token
            self._template = ChatTemplate(source, self._tokenizer, family, video_token)
            self._renderer = ConversationRenderer(self._template, self._placeholders.tokens)
        if config.vision:
            self._media = MediaLoader(config, options)
            if (token := self._media.preprocessor.image_token) != image_token:
                token_id = config.vision.image_token_id
                raise ConfigError(f"image_token_id {token_id} is not the id of {token}")
        elif mm_processor_kwargs:
            raise ConfigError("mm_processor_kwargs is set, but this model takes only text")

    @classmethod
    def from_options(cls, config: ModelConfig, options: EngineOptions) -> "PromptBuilder":
        return cls(config, **vars(options))

    def parse(
        self,
        messages: object,
        dialect: Dialect = "openai",
        max_prompt_tokens: int | None = None,
        ctx: PreprocessContext | None = None,
    ) -> Conversation:
        """Validates messages, and stops as soon as they are clearly over `max_prompt_tokens`."""
        template, _ = self._chat_template()
        length = LengthCheck(
            self._tokenizer, max_prompt_tokens, "messages", ctx or PreprocessContext()
        )
        return MessageParser(dialect, template.identifiers, length).parse(messages)

    def chat(
        self,
        messages: Conversation | Sequence[Mapping[str, Any]],
        *,
        functions: Functions | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        video_config: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        continue_token_ids: Sequence[int] | None = None,
        reasoning_effort: str | None = None,
        max_prompt_tokens: int | None = None,
        cache_salt: str = "",
        ctx: PreprocessContext | None = None,
    ) -> Prompt:
        """Takes a conversation whose URLs and paths are already loaded, or OpenAI's messages.

        `continue_token_ids` follow all that the template writes, as the start of the answer.
        `max_prompt_tokens` is the longest that could be served, and only bounds the work here.
        A finished prompt is returned even if it is longer, so the caller can report its length.
        """
        template, renderer = self._chat_template()
        ctx = ctx or PreprocessContext()
        if continue_token_ids is not None:
            self._check_continuation(continue_token_ids, max_prompt_tokens)
        if not isinstance(messages, Conversation):
            messages = self.parse(messages, max_prompt_tokens=max_prompt_tokens, ctx=ctx)
        video_fields = {"media_io_kwargs": video_io_options(media_io_kwargs)}
        video_fields["video_config"] = video_config
        media = None
        if self._media:
            media = self._media.open(messages, mm_processor_kwargs, video_fields, cache_salt, ctx)
        else:
            _check_text_only(messages, mm_processor_kwargs)
        conversation = media.conversation if media else messages
        length = LengthCheck(self._tokenizer, max_prompt_tokens, "messages", ctx)
        variables = template.check_variables(chat_template_kwargs, length)
        if continue_final_message:
            _check_continuable(conversation.messages, add_generation_prompt)
        options = RenderOptions(
            [{"type": "function", "function": f} for f in (functions or {}).values()],
            reasoning.with_effort(variables, reasoning_effort, template.efforts),
            add_generation_prompt is not False and not continue_final_message,
            continue_final_message,
        )

        escaped = [template.escape(template.compact(message)) for message in conversation.messages]
        render = partial(renderer.render, options=options, ctx=ctx)
        thinks = template.supports_thinking
        if thinks and continue_final_message:
            text = reasoning.render_continued(escaped, render, self._tokenizer.mark)
        else:
            text = render(escaped)
        turned_off = reasoning_effort == "none" and not options.variables["enable_thinking"]
        if thinks and turned_off and options.add_generation_prompt:
            text += self._tokenizer.mark(reasoning.empty_thought(text))

        LengthCheck(self._tokenizer, max_prompt_tokens, "messages", ctx).add_prompt(text)
        prompt = Prompt(self._encode(text, "messages"))
        if media:
            prompt = self._insert_media(text, prompt, media, max_prompt_tokens, ctx)
        if thinks and continue_final_message:
            prompt = replace(prompt, thinking=reasoning.thinking_within(escaped[-1]))
        return self._continue(prompt, list(continue_token_ids)) if continue_token_ids else prompt

    def _check_continuation(self, token_ids: object, max_prompt_tokens: int | None) -> None:
        param, vocab_size = "continue_token_ids", self._config.decoder.vocab_size
        if not isinstance(token_ids, list | tuple):
            raise RequestError(f"{param} must be a list of ids, not {excerpt(token_ids)}", param)
        if max_prompt_tokens is not None and len(token_ids) > max_prompt_tokens:
            raise context_exceeded(max_prompt_tokens, f"{param} has {len(token_ids)}", param)
        for index, token_id in enumerate(token_ids):
            if type(token_id) is not int or not 0 <= token_id < vocab_size:
                problem = f"must be an id from 0 to {vocab_size - 1}, not {excerpt(token_id)}"
                raise RequestError(f"{param}[{index}] {problem}", param)

    def _continue(self, prompt: Prompt, token_ids: list[int]) -> Prompt:
        text = self._tokenizer.pretrained.decode(token_ids)
        thinking = reasoning.thinking_continued(self.thinking(prompt), text)
        return replace(prompt.continued(token_ids), thinking=thinking)

    def _insert_media(
        self,
        text: str,
        prompt: Prompt,
        media: RequestMedia,
        max_prompt_tokens: int | None,
        ctx: PreprocessContext,
    ) -> Prompt:
        """`text` and `prompt` are the rendered messages, with a placeholder for each part."""
        assert self._media and self._template
        placeholders, parts = self._placeholders, media.conversation.media
        pieces = placeholders.split(text, parts, self._template.shows_video)
        if not parts:
            return prompt
        num_text_tokens = len(prompt.token_ids) - len(parts)
        loaded = list(self._media.load(media, num_text_tokens, max_prompt_tokens, ctx))
        filled = placeholders.fill(pieces, loaded)
        return placeholders.expand(self._encode(filled, "messages"), loaded)

    def text(
        self,
        prompt: str,
        add_special_tokens: bool = True,
        max_prompt_tokens: int | None = None,
        ctx: PreprocessContext | None = None,
    ) -> Prompt:
        """Tokenises a completion's prompt. Unlike chat messages, it may hold special tokens."""
        if not isinstance(prompt, str):
            raise RequestError("prompt must be a string", "prompt")
        ctx = ctx or PreprocessContext()
        LengthCheck(self._tokenizer, max_prompt_tokens, "prompt", ctx, raw=True).add_prompt(prompt)
        refuse_surrogates(prompt, "prompt", ctx.check_cancelled)
        return Prompt(self._encode(self._tokenizer.mark(prompt), "prompt", add_special_tokens))

    def read_tools(
        self,
        tools: object,
        choice: object = None,
        parallel: bool | None = None,
        max_prompt_tokens: int | None = None,
        ctx: PreprocessContext | None = None,
    ) -> tuple[Functions, Tools | None]:
        """Returns the functions to pass to `chat`, and the tools that the model may call."""
        LengthCheck(
            self._tokenizer, max_prompt_tokens, "tools", ctx or PreprocessContext()
        ).add_json(tools)
        functions = parse_functions(tools, ctx)
        call_format = self._template.call_format if self._template else HERMES
        return functions, choose_tools(functions, choice, parallel, call_format)

    def thinking(self, prompt: Prompt) -> Thinking:
        if not (self._template and self._template.supports_thinking):
            return "never"
        ending = self._tokenizer.pretrained.decode(list(prompt.token_ids[-16:]))
        return prompt.thinking or reasoning.thinking_after(ending)

    def token_bytes(self) -> list[bytes]:
        """The bytes of each token id. They are empty for special tokens and unused ids."""
        return self._tokenizer.token_bytes(self._config.decoder.vocab_size)

    def special_token_bytes(self) -> dict[int, bytes]:
        """The bytes of each special token, for requests with skip_special_tokens=False."""
        return self._tokenizer.special_token_bytes()

    def token_name(self, token_id: int) -> str:
        """The vocabulary's own spelling, or "" for an id with no token."""
        return self._tokenizer.token_name(token_id)

    def clear_caches(self) -> None:
        if self._media:
            self._media.clear_caches()

    def close(self) -> None:
        """Stops the processes that decode videos and PDFs."""
        if self._media:
            self._media.close()

    def _chat_template(self) -> tuple[ChatTemplate, ConversationRenderer]:
        if self._template is None or self._renderer is None:
            raise RequestError(
                "this model has no chat template: give it one with --chat-template, or send a "
                "plain prompt",
                "messages",
            )
        return self._template, self._renderer

    def _encode(self, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens)
        if (highest := max(token_ids, default=0)) >= self._config.decoder.vocab_size:
            name = self.token_name(highest)
            raise RequestError(f"the model has no embedding for the token {name!r}", param)
        return token_ids


def _check_text_only(conversation: Conversation, mm_processor_kwargs: object) -> None:
    if conversation.media:
        part = conversation.media[0]
        noun = "an image" if part.modality == "image" else f"a {part.noun}"
        raise RequestError(f"{part.param} is {noun}, but this model takes only text", part.param)
    if mm_processor_kwargs:
        param = "mm_processor_kwargs"
        raise RequestError(f"{param}: this model takes only text", param)


def _check_continuable(messages: Sequence[Message], add_generation_prompt: bool | None) -> None:
    param = "continue_final_message"
    if add_generation_prompt:
        raise RequestError(f"{param} and add_generation_prompt cannot both be true", param)
    if messages[-1].tool_calls:
        name = f"messages[{len(messages) - 1}]"
        raise RequestError(f"{param} cannot continue {name}, which ends with a tool call", name)
