"""Encodes a step's images, and keeps their embeddings for as long as the scheduler says."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.request import MediaSpan
from mmserve.runner.loading import Model
from mmserve.scheduler.encoder_cache import ImageSlice
from mmserve.vision.slicing import SlicedJob


@dataclass(frozen=True)
class _Unfinished:
    image: MediaSpan
    owner: int
    job: SlicedJob | None  # only on the owner's rank


class ImageEmbeddings(dict[bytes, Tensor]):
    """By digest. The ranks take turns to encode, and each keeps every result."""

    def __init__(self, model: Model, patches_per_call: int) -> None:
        self._model, self._patches_per_call, self._num_encoded = model, patches_per_call, 0
        self.unfinished: dict[bytes, _Unfinished] = {}

    def encode(self, images: list[MediaSpan]) -> None:
        tower, rank = self._model.tower, self._model.ranks.rank
        assert tower
        owners = [self._next_owner() for _ in images]
        own = [image for image, owner in zip(images, owners, strict=True) if owner == rank]
        for batch in self._batches(own):
            parts = tower.encode(*batch).split([image.num_tokens for image in batch])
            for image, part in zip(batch, parts, strict=True):
                # A view would keep the whole batch's memory for as long as any image is cached.
                self[image.digest] = part.clone() if len(batch) > 1 else part
            del parts, part
        for image, owner in zip(images, owners, strict=True):
            self._share(image, owner)

    def encode_slice(self, order: ImageSlice) -> None:
        tower, rank = self._model.tower, self._model.ranks.rank
        assert tower
        if order.image:
            owner = self._next_owner()
            job = tower.encode_in_slices(order.image, order.num_slices) if owner == rank else None
            self.unfinished[order.digest] = _Unfinished(order.image, owner, job)
        unfinished = self.unfinished[order.digest]
        if order.share < 1:
            if unfinished.job:
                unfinished.job.run_until(order.share)
            return
        if unfinished.job:
            self[order.digest] = unfinished.job.finish()
        del self.unfinished[order.digest]
        self._share(unfinished.image, unfinished.owner)

    def drop(self, digest: bytes) -> None:
        if not self.unfinished.pop(digest, None):
            del self[digest]

    def clear(self) -> None:
        super().clear()
        self.unfinished.clear()

    def _next_owner(self) -> int:
        self._num_encoded += 1
        return (self._num_encoded - 1) % self._model.ranks.size

    def _share(self, image: MediaSpan, owner: int) -> None:
        config, ranks, kernels = self._model.config, self._model.ranks, self._model.kernels
        assert config.vision
        if owner != ranks.rank:
            width = config.decoder.hidden_size * (1 + len(config.vision.deepstack_layers))
            shape = image.num_tokens, width
            self[image.digest] = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        ranks.broadcast(self[image.digest], owner)

    def _batches(self, images: list[MediaSpan]) -> Iterator[list[MediaSpan]]:
        batch, patches = list[MediaSpan](), 0
        for image in images:
            if batch and patches + image.num_patches > self._patches_per_call:
                yield batch
                batch, patches = [], 0
            batch.append(image)
            patches += image.num_patches
        if batch:
            yield batch
