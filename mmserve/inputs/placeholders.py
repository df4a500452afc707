"""Replaces the placeholders of a rendered prompt with their media's tokens and spans."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mmserve.config import ModelConfig
from mmserve.inputs.conversation import MediaPart
from mmserve.inputs.tokenizer import Tokenizer
from mmserve.request import MediaSpan, Prompt
from mmserve.request_errors import RequestError
from mmserve.vision.positions import mrope_positions
from mmserve.vision.preprocess import PreparedImage


class Placeholders:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._vision, self._tokenizer = config.vision, tokenizer
        self._has_mrope = any(config.decoder.rope.axes)
        ids = config.vision.placeholder_ids if config.vision else ()
        # Marked. An image's comes first, and then a video's if the model has one.
        self.tokens = [tokenizer.mark(name) for name in map(tokenizer.token_name, ids) if name]
        self.video_token = "".join(self.tokens[1:])

    def split(self, text: str, parts: Sequence[MediaPart], shows_video: bool) -> list[str]:
        """The text around the parts' placeholders. Unless `shows_video`, all are an image's."""
        expected = [self.tokens[shows_video and part.modality == "video"] for part in parts]
        tokens = dict.fromkeys([self.tokens[0], *expected])
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text)
        if len(placed := pieces[1::2]) != len(expected):
            raise RequestError(
                f"the messages have {len(expected)} image(s) and video(s), but the chat template "
                f"placed {len(placed)}; some templates take them only from the user",
                "messages",
            )
        if placed != expected:
            raise RequestError("the chat template reorders the images and videos", "messages")
        return pieces[::2]

    def fill(self, pieces: list[str], media: Sequence[PreparedImage]) -> str:
        """It is done before tokenising, since a video's markup may share a token with the text."""
        text = pieces[:1]
        for one, after in zip(media, pieces[1:], strict=True):
            start, end = map(self._tokenizer.mark, one.replaced_markers)
            if text[-1].endswith(start) and after.startswith(end):
                text[-1], after = text[-1].removesuffix(start), after.removeprefix(end)
            text += self._tokenizer.mark(one.markup), after
        return "".join(text)

    def expand(self, filled_ids: list[int], media: Sequence[PreparedImage]) -> Prompt:
        """Repeats each placeholder for as many tokens as its span has."""
        assert self._vision
        unplaced = [span for one in media for span in one.spans][::-1]
        has_video = any(span.modality == "video" for span in unplaced)
        ids = self._vision.placeholder_ids if has_video else (self._vision.image_token_id,)
        if sum(map(filled_ids.count, ids)) != len(unplaced):
            raise RequestError("the text has a token that stands for a video", "messages")
        token_ids: list[int] = []
        spans: list[MediaSpan] = []
        for token_id in filled_ids:
            if token_id in ids:
                spans.append(replace(unplaced.pop(), offset=len(token_ids)))
                token_ids += [token_id] * spans[-1].num_tokens
            else:
                token_ids.append(token_id)
        positions = None
        if self._has_mrope:
            positions = mrope_positions(len(token_ids), spans, self._vision.merge_size)
        return Prompt(token_ids, tuple(spans), positions)
