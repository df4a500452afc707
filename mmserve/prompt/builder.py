"""Puts the template, the tokenizer and the image preprocessor together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.prompt.image_cache import ImageCache
from mmserve.prompt.messages import ImagePart, check_unicode, parse_messages
from mmserve.prompt.template import ChatTemplate, find_template
from mmserve.prompt.tokenizer import Tokenizer
from mmserve.prompt.tools import HERMES, Functions, choose_tools, parse_functions
from mmserve.request import ImageSpan, Prompt, RequestError, Thinking, Tools
from mmserve.sampling.blame import blame
from mmserve.vision.decode import decode_image
from mmserve.vision.positions import mrope_positions
from mmserve.vision.preprocess import PreparedImage, Preprocessor, load_preprocessor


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
        self._config, self._max_images, self._max_pixels = config, max_images, max_image_pixels
        source = find_template(config, chat_template)
        self._tokenizer = Tokenizer(config.path)
        self._template = None if source is None else ChatTemplate(source, self._tokenizer)
        self._preprocessor = self._load_preprocessor(mm_processor_kwargs or {})
        self.image_cache = ImageCache()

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
        add_generation_prompt: bool = True,
        max_tokens: int | None = None,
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
        parsed, images = parse_messages(messages)
        if images and self._preprocessor is None:
            name = images[0].name
            raise RequestError(f"{name} is an image, but this model takes only text", name)
        if len(images) > self._max_images:
            raise RequestError(
                f"messages take at most {self._max_images} images (max_images), not {len(images)}",
                "messages",
            )
        shown = [{"type": "function", "function": f} for f in (functions or {}).values()]
        options = self._check_options(mm_processor_kwargs)
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping):
            raise RequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
        check_unicode(variables, "chat_template_kwargs")

        text = self._template.render(parsed, shown, variables, add_generation_prompt)
        self._check_length(text, max_tokens, "messages")
        token_ids = self._encode(text, "messages")
        if self._config.vision is None:
            return Prompt(token_ids)
        return self._insert_images(token_ids, images, options, max_tokens)

    def text(
        self, prompt: str, add_special_tokens: bool = True, max_tokens: int | None = None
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

    def token_name(self, token_id: int) -> str:
        """The vocabulary's own spelling, or "" for an id with no token."""
        return self._tokenizer.token_name(token_id)

    def _load_preprocessor(self, options: Mapping[str, Any]) -> Preprocessor | None:
        vision = self._config.vision
        if vision is None:
            if options:
                raise ConfigError("mm_processor_kwargs is set, but this model takes only text")
            return None
        try:
            preprocessor = load_preprocessor(self._config, options)
        except RequestError as error:
            raise ConfigError(f"mm_processor_kwargs: {error}") from error
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"cannot load the model's image processor: {error}") from error
        token = preprocessor.image_token
        if self._tokenizer.token_name(vision.image_token_id) != token:
            raise ConfigError(f"image_token_id {vision.image_token_id} is not the id of {token}")
        return preprocessor

    def _check_options(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        with blame("mm_processor_kwargs:", "mm_processor_kwargs"):
            if self._preprocessor is not None:
                return self._preprocessor.check({} if options is None else options)
            if options:
                raise RequestError("this model takes only text")
        return {}

    def _check_length(self, text: str, max_tokens: int | None, param: str) -> None:
        if max_tokens is not None and len(text) > max_tokens * (self._tokenizer.longest_token + 1):
            raise _too_long(f"has {len(text)} characters", max_tokens, param)

    def _encode(self, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens)
        if (highest := max(token_ids, default=0)) >= self._config.decoder.vocab_size:
            name = self.token_name(highest)
            raise RequestError(f"the model has no embedding for the token {name!r}", param)
        return token_ids

    def _insert_images(
        self,
        template_ids: list[int],
        images: list[ImagePart],
        options: dict[str, Any],
        max_tokens: int | None,
    ) -> Prompt:
        """Grow each image token of the template into its image's markup and spans."""
        vision = self._config.vision
        assert vision is not None
        if (places := template_ids.count(vision.image_token_id)) != len(images):
            raise RequestError(
                f"the messages have {len(images)} image(s), but the chat template placed "
                f"{places}; some templates take images only from the user",
                "messages",
            )
        token_ids: list[int] = []
        spans: list[ImageSpan] = []
        waiting = iter(images)
        for index, template_id in enumerate(template_ids):
            if template_id != vision.image_token_id:
                token_ids.append(template_id)
                continue
            at_least = len(token_ids) + len(template_ids) - index
            if max_tokens is not None and at_least > max_tokens:
                raise _too_long(f"has at least {at_least} tokens", max_tokens)
            prepared = self._prepare(next(waiting), options)
            unplaced = iter(prepared.spans)
            for token_id in self._tokenizer.encode(self._tokenizer.mark(prepared.markup)):
                if token_id == vision.image_token_id:
                    spans.append(replace(next(unplaced), offset=len(token_ids)))
                    token_ids += [token_id] * spans[-1].num_tokens
                else:
                    token_ids.append(token_id)
        positions = None
        if spans and any(self._config.decoder.rope.axes):
            positions = mrope_positions(len(token_ids), spans, vision.merge_size)
        return Prompt(token_ids, tuple(spans), positions)

    def _prepare(self, part: ImagePart, options: dict[str, Any]) -> PreparedImage:
        preprocessor = self._preprocessor
        assert preprocessor is not None
        with blame(f"{part.name}:", part.name):
            options = options | preprocessor.check(part.options)

        def prepare() -> PreparedImage:
            image = decode_image(part.source, part.name, self._max_pixels)
            with blame(f"{part.name}:", part.name):
                return preprocessor.prepare(image, options, part.low_detail)

        return self.image_cache.get(part.source, (options, part.low_detail), prepare)


def _too_long(size: str, max_tokens: int, param: str = "messages") -> RequestError:
    return RequestError(
        f"the prompt {size}, but the maximum context length leaves room for {max_tokens} tokens",
        param,
    )
