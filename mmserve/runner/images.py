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
    owner: int  # the rank that encodes it
    job: SlicedJob | None  # only on the owner's rank


class ImageEmbeddings(dict[bytes, Tensor]):
    """The encoder cache's tensors, by image digest.

    Images go to the ranks round-robin. The rank that encodes one broadcasts the result to all.
    """

    def __init__(self, model: Model, patches_per_call: int) -> None:
        self._model, self._patches_per_call, self._num_encoded = model, patches_per_call, 0
        self.unfinished: dict[bytes, _Unfinished] = {}

    def encode(self, images: list[MediaSpan]) -> None:
        tower, rank = self._model.tower, self._model.ranks.rank
        assert tower
        owners = [self._next_owner() for _ in images]
        local = [image for image, owner in zip(images, owners, strict=True) if owner == rank]
        for batch in self._batches(local):
            parts = tower.encode(*batch).split([image.num_tokens for image in batch])
            for image, part in zip(batch, parts, strict=True):
                # A view would keep the whole batch's memory for as long as any image is cached.
                self[image.digest] = part.clone() if len(batch) > 1 else part
            del parts, part
        for image, owner in zip(images, owners, strict=True):
            self._broadcast(image, owner)

    def encode_slice(self, image_slice: ImageSlice) -> None:
        tower, rank = self._model.tower, self._model.ranks.rank
        assert tower
        if image_slice.image:
            owner = self._next_owner()
            job = (
                tower.encode_in_slices(image_slice.image, image_slice.num_slices)
                if owner == rank
                else None
            )
            self.unfinished[image_slice.digest] = _Unfinished(image_slice.image, owner, job)
        unfinished = self.unfinished[image_slice.digest]
        if image_slice.progress < 1:
            if unfinished.job:
                unfinished.job.run_until(image_slice.progress)
            return
        if unfinished.job:
            self[image_slice.digest] = unfinished.job.finish()
        del self.unfinished[image_slice.digest]
        self._broadcast(unfinished.image, unfinished.owner)

    def drop(self, digest: bytes) -> None:
        if not self.unfinished.pop(digest, None):
            del self[digest]

    def clear(self) -> None:
        super().clear()
        self.unfinished.clear()

    def _next_owner(self) -> int:
        self._num_encoded += 1
        return (self._num_encoded - 1) % self._model.ranks.size

    def _broadcast(self, image: MediaSpan, owner: int) -> None:
        config, ranks, kernels = self._model.config, self._model.ranks, self._model.kernels
        assert config.vision
        if owner != ranks.rank:
            width = config.decoder.hidden_size * (1 + len(config.vision.deepstack_layers))
            shape = image.num_tokens, width
            self[image.digest] = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        ranks.broadcast(self[image.digest], owner)

    def _batches(self, images: list[MediaSpan]) -> Iterator[list[MediaSpan]]:
        batch, patches = list[MediaSpan](), 0
        for image in sorted(images, key=lambda image: image.adapter_slot):
            is_full = patches + image.num_patches > self._patches_per_call
            if batch and (is_full or image.adapter_slot != batch[0].adapter_slot):
                yield batch
                batch, patches = [], 0
            batch.append(image)
            patches += image.num_patches
        if batch:
            yield batch
