"""Puts the template, the tokenizer and the image preprocessor together."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmserve.config import EngineOptions, ModelConfig
from mmserve.prompt.images import PromptImages
from mmserve.prompt.messages import check_unicode, parse_messages
from mmserve.prompt.template import ChatTemplate, find_template
from mmserve.prompt.tokenizer import Tokenizer
from mmserve.prompt.tools import HERMES, Functions, choose_tools, parse_functions
from mmserve.prompt.work import Work
from mmserve.request import Prompt, RequestError, Thinking, Tools


class PromptBuilder:
    """Gives the ids and pixels that transformers' processor gives. Threads may share one."""

    def __init__(
        self,
        config: ModelConfig,
        chat_template: str | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        max_images: int = EngineOptions.max_images,
        max_image_pixels: int = EngineOptions.max_image_pixels,
    ) -> None:
        self._config = config
        source = find_template(config, chat_template)
        self._tokenizer = Tokenizer(config.path)
        self._template = None if source is None else ChatTemplate(source, self._tokenizer)
        self._images = PromptImages(
            config, self._tokenizer, mm_processor_kwargs or {}, max_images, max_image_pixels
        )
        self.image_cache = self._images.cache

    @classmethod
    def from_options(cls, config: ModelConfig, options: EngineOptions) -> "PromptBuilder":
        limits = options.max_images, options.max_image_pixels
        return cls(config, options.chat_template, options.mm_processor_kwargs, *limits)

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
        if self._template is None:
            raise RequestError(
                "this model has no chat template: give it one with --chat-template, or send a "
                "plain prompt",
                "messages",
            )
        work = work or Work()
        parsed, images = self._images.admit(*parse_messages(messages), work)
        shown = [{"type": "function", "function": f} for f in (functions or {}).values()]
        options = self._images.check_options(mm_processor_kwargs)
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping):
            raise RequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
        check_unicode(variables, "chat_template_kwargs")

        text = self._template.render(parsed, shown, variables, add_generation_prompt is not False)
        self._check_length(text, max_tokens, "messages")
        token_ids = self._encode(text, "messages")
        if self._config.vision is None:
            return Prompt(token_ids)
        return self._images.insert(token_ids, images, options, max_tokens, cache_salt, work)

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
        self._check_length(prompt, max_tokens, "prompt")
        check_unicode(prompt, "prompt")
        return Prompt(self._encode(self._tokenizer.mark(prompt), "prompt", add_special_tokens))

    def read_tools(
        self, tools: object, choice: object = None, parallel: bool | None = None
    ) -> tuple[Functions, Tools | None]:
        """The functions for `chat` to show, and what the answer may call."""
        functions = parse_functions(tools)
        call_format = self._template.call_format if self._template else HERMES
        return functions, choose_tools(functions, choice, parallel, call_format)

    def thinking(self, prompt: Prompt) -> Thinking:
        """A reasoning model's template may open the <think> part itself, or close it at once."""
        if not (self._template and self._template.knows_thinking):
            return "never"
        ending = self._tokenizer.pretrained.decode(prompt.token_ids[-16:]).rstrip()
        if ending.endswith("</think>"):
            return "never"
        return "open" if ending.endswith("<think>") else "optional"

    def token_bytes(self) -> list[bytes]:
        """What each id adds to the text: nothing for a special token or an id with no token."""
        return self._tokenizer.token_bytes(self._config.decoder.vocab_size)

    def special_token_bytes(self) -> dict[int, bytes]:
        """What special tokens add to the text of an answer that keeps them."""
        return self._tokenizer.special_token_bytes()

    def token_name(self, token_id: int) -> str:
        """The vocabulary's own spelling, or "" for an id with no token."""
        return self._tokenizer.token_name(token_id)

    def _check_length(self, text: str, max_tokens: int | None, param: str) -> None:
        if max_tokens is not None and len(text) > max_tokens * (self._tokenizer.longest_token + 1):
            raise _too_long(f"has {len(text)} characters", max_tokens, param)

    def _encode(self, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens)
        if (highest := max(token_ids, default=0)) >= self._config.decoder.vocab_size:
            name = self.token_name(highest)
            raise RequestError(f"the model has no embedding for the token {name!r}", param)
        return token_ids


def _too_long(size: str, max_tokens: int, param: str = "messages") -> RequestError:
    return RequestError(
        f"the prompt {size}, but the maximum context length leaves room for {max_tokens} tokens",
        param,
    )
