"""Encodes a step's images, and keeps their embeddings for as long as the scheduler says."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mmserve.request import ImageSpan
from mmserve.runner.loading import Model


class ImageEmbeddings(dict[bytes, Tensor]):
    """By digest. The ranks take turns to encode, and each keeps every result."""

    def __init__(self, model: Model, patches_per_call: int) -> None:
        self._model, self._patches_per_call, self._num_encoded = model, patches_per_call, 0

    def encode(self, images: list[ImageSpan]) -> None:
        model, ranks, kernels = self._model, self._model.ranks, self._model.kernels
        assert model.tower and model.config.vision
        owners = [(self._num_encoded + i) % ranks.size for i in range(len(images))]
        self._num_encoded += len(images)
        own = [image for image, owner in zip(images, owners, strict=True) if owner == ranks.rank]
        for batch in self._batches(own):
            parts = model.tower.encode(*batch).split([image.num_tokens for image in batch])
            for image, part in zip(batch, parts, strict=True):
                # A view would keep the whole batch's memory for as long as any image is cached.
                self[image.digest] = part.clone() if len(batch) > 1 else part
            del parts, part

        width = model.config.decoder.hidden_size * (1 + len(model.config.vision.deepstack_layers))
        for image, owner in zip(images, owners, strict=True):
            if owner != ranks.rank:
                shape = image.num_tokens, width
                self[image.digest] = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
            ranks.broadcast(self[image.digest], owner)

    def _batches(self, images: list[ImageSpan]) -> Iterator[list[ImageSpan]]:
        batch, patches = list[ImageSpan](), 0
        for image in images:
            if batch and patches + image.num_patches > self._patches_per_call:
                yield batch
                batch, patches = [], 0
            batch.append(image)
            patches += image.num_patches
        if batch:
            yield batch
