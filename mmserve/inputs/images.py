"""Expands each image placeholder of a rendered prompt into that image's tokens and spans."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from mmserve.config import ConfigError, ModelConfig
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Conversation, MediaPart
from mmserve.inputs.image_cache import ImageCache, digest_of
from mmserve.inputs.image_loader import ImageLoader, PendingImage
from mmserve.inputs.tokenizer import Tokenizer
from mmserve.models.registry import vision_family
from mmserve.request import MediaSpan, Prompt, RequestError, context_exceeded, error_context
from mmserve.vision.image_file import image_errors, is_tiff, read_file, tiff_pages
from mmserve.vision.positions import mrope_positions
from mmserve.vision.preprocess import PreparedImage, Preprocessor

_NO_PIXELS = np.empty(0, np.uint8)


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
        self._loader: ImageLoader | None = None
        if self._preprocessor is not None:
            self._loader = ImageLoader(self._preprocessor, self.cache, max_pixels)

    def check_and_split_pages(
        self, conversation: Conversation, ctx: PreprocessContext
    ) -> Conversation:
        """Checks the number of images, and gives each page of a TIFF its own part."""
        images = conversation.media
        if images and self._preprocessor is None:
            param = images[0].param
            raise RequestError(f"{param} is an image, but this model takes only text", param)
        count = len(images)
        self._check_count(count)

        def split(part: MediaPart) -> list[MediaPart]:
            nonlocal count
            pages = self._pages(part, ctx)
            count += len(pages) - 1
            self._check_count(count, ", counting each page of a TIFF")
            return pages

        return conversation.expand_media(split)

    def _check_count(self, count: int, note: str = "") -> None:
        if count > (most := self._max_images):
            message = f"messages take at most {most} images (max_images), not {count}{note}"
            raise RequestError(message, "messages")

    def _pages(self, part: MediaPart, ctx: PreprocessContext) -> list[MediaPart]:
        with image_errors(part.param, self._max_pixels):
            if isinstance(part.source, Image.Image) or not is_tiff(part.source):
                return [part]
            data = read_file(part.source, ctx.check_cancelled)
            frames = tiff_pages(data, ctx.check_cancelled)
            return [replace(part, source=data, frame=frame) for frame in frames]

    def _load_preprocessor(self, options: Mapping[str, Any]) -> Preprocessor | None:
        vision = self._config.vision
        if vision is None:
            if options:
                raise ConfigError("mm_processor_kwargs is set, but this model takes only text")
            return None
        try:
            preprocessor = vision_family(self._config).load_preprocessor(self._config, options)
        except RequestError as error:
            raise ConfigError(f"mm_processor_kwargs: {error}") from error
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"cannot load the model's image processor: {error}") from error
        token = preprocessor.image_token
        if self._tokenizer.token_name(vision.image_token_id) != token:
            raise ConfigError(f"image_token_id {vision.image_token_id} is not the id of {token}")
        return preprocessor

    def check_options(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        with error_context("mm_processor_kwargs:", "mm_processor_kwargs"):
            if self._preprocessor is not None:
                return self._preprocessor.check({} if options is None else options)
            if options:
                raise RequestError("this model takes only text")
        return {}

    def insert(
        self,
        template_ids: list[int],
        images: Sequence[MediaPart],
        options: dict[str, Any],
        max_prompt_tokens: int | None,
        cache_salt: str,
        ctx: PreprocessContext,
    ) -> Prompt:
        """Replaces each placeholder in `template_ids` with its image's tokens."""
        vision = self._config.vision
        assert vision is not None
        if (places := template_ids.count(vision.image_token_id)) != len(images):
            raise RequestError(
                f"the messages have {len(images)} image(s), but the chat template placed "
                f"{places}; some templates take images only from the user",
                "messages",
            )
        loaded = self._load(images, options, len(template_ids), max_prompt_tokens, cache_salt, ctx)
        token_ids: list[int] = []
        spans: list[MediaSpan] = []
        for template_id in template_ids:
            if template_id != vision.image_token_id:
                token_ids.append(template_id)
                continue
            prepared = next(loaded)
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

    def _load(
        self,
        parts: Sequence[MediaPart],
        options: dict[str, Any],
        num_template_tokens: int,
        max_prompt_tokens: int | None,
        cache_salt: str,
        ctx: PreprocessContext,
    ) -> Iterator[PreparedImage]:
        """Reads all headers first, to refuse a prompt that cannot fit before any decoding."""
        assert self._loader is not None
        if not isinstance(cache_salt, str):
            raise RequestError("cache_salt must be a string", "cache_salt")
        salt = digest_of(cache_salt) if cache_salt else b""
        min_tokens = num_template_tokens

        def check_length() -> None:
            if max_prompt_tokens is not None and min_tokens > max_prompt_tokens:
                problem = f"the prompt has at least {min_tokens} tokens"
                raise context_exceeded(max_prompt_tokens, problem, "messages")

        inspected = []
        digests: dict[int, bytes] = {}
        for part in parts:
            ctx.check_cancelled()
            check_length()
            inspected.append(self._loader.inspect(part, options, salt, digests, ctx))
            min_tokens += inspected[-1].num_tokens - 1  # They replace one placeholder.
        if inspected:
            check_length()
            vision = self._config.vision
            assert vision is not None
            bytes_per_token = 3 * (vision.patch_size * vision.merge_size) ** 2
            ctx.reserve_pixels(bytes_per_token * sum(image.num_tokens for image in inspected))
        for image in inspected:
            check_length()
            prepared = self._loader.load(image, ctx) if isinstance(image, PendingImage) else image
            min_tokens += prepared.num_tokens - image.num_tokens
            if not ctx.needs_pixels:
                spans = [replace(span, pixels=_NO_PIXELS) for span in prepared.spans]
                prepared = replace(prepared, spans=spans)
            yield prepared
