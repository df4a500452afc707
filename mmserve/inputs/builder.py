"""Puts the template, the tokenizer and the image preprocessor together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.inputs import reasoning
from mmserve.inputs.conversation import ConversationRenderer
from mmserve.inputs.images import PromptImages
from mmserve.inputs.length import LengthCheck
from mmserve.inputs.messages import Message, check_unicode, parse_messages
from mmserve.inputs.template import ChatTemplate, RenderOptions, find_template
from mmserve.inputs.tokenizer import Tokenizer
from mmserve.inputs.tools import Functions, choose_tools, parse_functions
from mmserve.inputs.work import Work
from mmserve.models.registry import find_text_family
from mmserve.request import HERMES, Prompt, RequestError, Thinking, Tools


class PromptBuilder:
    """Gives the ids and pixels that transformers' processor gives. Threads may share one."""

    def __init__(
        self,
        config: ModelConfig,
        chat_template: str | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        max_images: int = EngineOptions.max_images,
        max_image_pixels: int = EngineOptions.max_image_pixels,
        allowed_special_tokens: str | None = None,
    ) -> None:
        self._config = config
        source = find_template(config, chat_template)
        allowed = [name.strip() for name in (allowed_special_tokens or "").split(",")]
        self._tokenizer = Tokenizer(config.path, [name for name in allowed if name])
        image_token = self.token_name(config.vision.image_token_id) if config.vision else None
        if image_token and image_token in allowed:
            raise ConfigError(
                f"allowed_special_tokens cannot name {image_token}, which stands for an image"
            )
        family = find_text_family(config.text_family)
        self._template = None if source is None else ChatTemplate(source, self._tokenizer, family)
        self._renderer = None
        if self._template is not None:
            marked_image_token = image_token and self._tokenizer.mark(image_token)
            self._renderer = ConversationRenderer(self._template, marked_image_token)
        self._images = PromptImages(
            config, self._tokenizer, mm_processor_kwargs or {}, max_images, max_image_pixels
        )
        self.image_cache = self._images.cache

    @classmethod
    def from_options(cls, config: ModelConfig, options: EngineOptions) -> "PromptBuilder":
        limits = options.max_images, options.max_image_pixels
        allowed = options.allowed_special_tokens
        return cls(config, options.chat_template, options.mm_processor_kwargs, *limits, allowed)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        functions: Functions | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        max_tokens: int | None = None,
        cache_salt: str = "",
        work: Work | None = None,
    ) -> Prompt:
        """`max_tokens` is the longest prompt that could be served, and only bounds the work here.

        A finished prompt comes back even if it is longer, so that the caller can name its length.
        """
        if self._template is None or self._renderer is None:
            raise RequestError(
                "this model has no chat template: give it one with --chat-template, or send a "
                "plain prompt",
                "messages",
            )
        work = work or Work()
        length = LengthCheck(self._tokenizer, max_tokens, "messages", work)
        parsed, images = parse_messages(messages, self._template.words, length)
        parsed, images = self._images.admit(parsed, images, work)
        image_options = self._images.check_options(mm_processor_kwargs)
        variables = self._template.check_variables(chat_template_kwargs, length)
        if continue_final_message:
            _check_continuable(parsed, add_generation_prompt)
        options = RenderOptions(
            [{"type": "function", "function": f} for f in (functions or {}).values()],
            reasoning.with_effort(variables, reasoning_effort),
            add_generation_prompt is not False and not continue_final_message,
            continue_final_message,
        )

        parsed = [self._template.escape(self._template.compact(message)) for message in parsed]
        render = partial(self._renderer.render, options=options, work=work)
        thinks = self._template.knows_thinking
        if thinks and continue_final_message:
            text = reasoning.render_continued(parsed, render, self._tokenizer.mark)
        else:
            text = render(parsed)
        turned_off = reasoning_effort == "none" and not options.variables["enable_thinking"]
        if thinks and turned_off and options.add_generation_prompt:
            text += self._tokenizer.mark(reasoning.empty_thought(text))

        LengthCheck(self._tokenizer, max_tokens, "messages", work).add_prompt(text)
        token_ids = self._encode(text, "messages")
        prompt = Prompt(token_ids)
        if self._config.vision is not None:
            prompt = self._images.insert(
                token_ids, images, image_options, max_tokens, cache_salt, work
            )
        if thinks and continue_final_message:
            prompt = replace(prompt, thinking=reasoning.thinking_within(parsed[-1]))
        return prompt

    def text(
        self,
        prompt: str,
        add_special_tokens: bool = True,
        max_tokens: int | None = None,
        work: Work | None = None,
    ) -> Prompt:
        """A raw prompt, whose author is trusted to write special tokens."""
        if not isinstance(prompt, str):
            raise RequestError("prompt must be a string", "prompt")
        work = work or Work()
        LengthCheck(self._tokenizer, max_tokens, "prompt", work, raw=True).add_prompt(prompt)
        check_unicode(prompt, "prompt", work)
        return Prompt(self._encode(self._tokenizer.mark(prompt), "prompt", add_special_tokens))

    def read_tools(
        self,
        tools: object,
        choice: object = None,
        parallel: bool | None = None,
        max_tokens: int | None = None,
        work: Work | None = None,
    ) -> tuple[Functions, Tools | None]:
        """The functions for `chat` to show, and what the answer may call."""
        LengthCheck(self._tokenizer, max_tokens, "tools", work or Work()).add_json(tools)
        functions = parse_functions(tools, work)
        call_format = self._template.call_format if self._template else HERMES
        return functions, choose_tools(functions, choice, parallel, call_format)

    def thinking(self, prompt: Prompt) -> Thinking:
        if not (self._template and self._template.knows_thinking):
            return "never"
        ending = self._tokenizer.pretrained.decode(list(prompt.token_ids[-16:]))
        return prompt.thinking or reasoning.thinking_after(ending)

    def token_bytes(self) -> list[bytes]:
        """What each id adds to the text: nothing for a special token or an id with no token."""
        return self._tokenizer.token_bytes(self._config.decoder.vocab_size)

    def special_token_bytes(self) -> dict[int, bytes]:
        """What special tokens add to the text of an answer that keeps them."""
        return self._tokenizer.special_token_bytes()

    def token_name(self, token_id: int) -> str:
        """The vocabulary's own spelling, or "" for an id with no token."""
        return self._tokenizer.token_name(token_id)

    def _encode(self, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens)
        if (highest := max(token_ids, default=0)) >= self._config.decoder.vocab_size:
            name = self.token_name(highest)
            raise RequestError(f"the model has no embedding for the token {name!r}", param)
        return token_ids


def _check_continuable(messages: list[Message], add_generation_prompt: bool | None) -> None:
    param = "continue_final_message"
    if add_generation_prompt:
        raise RequestError(f"{param} and add_generation_prompt cannot both be true", param)
    if "tool_calls" in messages[-1]:
        name = f"messages[{len(messages) - 1}]"
        raise RequestError(f"{param} cannot continue {name}, which ends with a tool call", name)
