"""Grows each image token of a rendered template into its image's markup and spans."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmserve.config import ConfigError, ModelConfig
from mmserve.prompt.image_cache import ImageCache
from mmserve.prompt.messages import ImagePart, Message
from mmserve.prompt.tokenizer import Tokenizer
from mmserve.prompt.work import Work
from mmserve.request import ImageSpan, Prompt, RequestError, context_exceeded
from mmserve.sampling.blame import blame
from mmserve.vision.decode import decode_image
from mmserve.vision.positions import mrope_positions
from mmserve.vision.preprocess import PreparedImage, Preprocessor, load_preprocessor


class PromptImages:
    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        options: Mapping[str, Any],
        max_images: int,
        max_pixels: int,
    ) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._max_images, self._max_pixels = max_images, max_pixels
        self._preprocessor = self._load_preprocessor(options)
        self.cache = ImageCache()

    def admit(
        self, messages: list[Message], images: list[ImagePart], work: Work
    ) -> tuple[list[Message], list[ImagePart]]:
        """The parsed messages and their images, as the template is to see them."""
        if images and self._preprocessor is None:
            name = images[0].name
            raise RequestError(f"{name} is an image, but this model takes only text", name)
        if len(images) > self._max_images:
            raise RequestError(
                f"messages take at most {self._max_images} images (max_images), not {len(images)}",
                "messages",
            )
        return messages, images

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

    def check_options(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        with blame("mm_processor_kwargs:", "mm_processor_kwargs"):
            if self._preprocessor is not None:
                return self._preprocessor.check({} if options is None else options)
            if options:
                raise RequestError("this model takes only text")
        return {}

    def insert(
        self,
        template_ids: list[int],
        images: list[ImagePart],
        options: dict[str, Any],
        max_tokens: int | None,
        cache_salt: str,
        work: Work,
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
                problem = f"the prompt has at least {at_least} tokens"
                raise context_exceeded(max_tokens, problem, "messages")
            work.check()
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

        return self.cache.get(part.source, (options, part.low_detail), prepare)
