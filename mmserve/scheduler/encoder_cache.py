"""Decides when each image is encoded, and how long it is cached. The runner holds the tensors."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from mmserve.request import MediaSpan


@dataclass(frozen=True)
class EncoderLimits:
    """Work is counted in patches. A large image's count for more, since attention is quadratic."""

    work_per_step: int  # If images are not sliced, a step's first image may exceed this.
    cache_tokens: int
    work_per_slice: int | None = None  # An image that is more work is encoded over several steps.
    work_of: Callable[[MediaSpan], int] = attrgetter("num_patches")


@dataclass(frozen=True)
class ImageSlice:
    """One step's part in encoding a large image."""

    digest: bytes
    progress: float  # the fraction of the image's work that is done after this slice
    image: MediaSpan | None  # Only the first slice carries the pixels.
    num_slices: int  # how many the image would take if it had the encoder to itself


@dataclass
class EncoderBatch:
    work_left: int
    work_done: int = 0
    may_begin_slicing: bool = True
    images: list[MediaSpan] = field(default_factory=list)  # to encode whole
    slices: list[ImageSlice] = field(default_factory=list)

    def spend(self, work: int) -> None:
        self.work_left -= work
        self.work_done += work


@dataclass
class _Unfinished:
    num_patches: int
    work_done: int = 0


class EncoderCache:
    def __init__(self, limits: EncoderLimits) -> None:
        self._limits = limits
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # tokens by digest, in LRU order
        self._unfinished: dict[bytes, _Unfinished] = {}
        self.num_tokens = 0

    def __contains__(self, image: MediaSpan) -> bool:
        return image.digest in self._sizes

    def schedule(self, image: MediaSpan, batch: EncoderBatch) -> bool:
        """Schedule as much of the image as fits. Returns whether this step can prefill it."""
        if image not in self:
            work, slice_work = self._limits.work_of(image), self._limits.work_per_slice
            if slice_work and work > slice_work:
                if not self._schedule_slice(image, work, slice_work, batch):
                    return False
            elif work > batch.work_left and batch.work_done:
                batch.work_left = 0  # Later images must not overtake this one.
                return False
            else:
                batch.images.append(image)
                batch.spend(work)
            self._sizes[image.digest] = image.num_tokens
            self.num_tokens += image.num_tokens
        self.touch(image)
        return True

    def _schedule_slice(
        self, image: MediaSpan, work: int, slice_work: int, batch: EncoderBatch
    ) -> bool:
        """Schedule the image's next slice, if it fits. Returns whether that completes the image."""
        if batch.work_left <= 0 or any(other.digest == image.digest for other in batch.slices):
            return False
        if is_first := image.digest not in self._unfinished:
            # Each unfinished image holds its activations. If each new one is at most half the size
            # of the others, they add up to less than twice the largest's.
            if any(2 * image.num_patches > u.num_patches for u in self._unfinished.values()):
                batch.may_begin_slicing = False  # Otherwise later images could starve this one.
            if not batch.may_begin_slicing:
                return False
            self._unfinished[image.digest] = _Unfinished(image.num_patches)
        unfinished = self._unfinished[image.digest]
        taken = min(slice_work, batch.work_left, work - unfinished.work_done)
        unfinished.work_done += taken
        batch.spend(taken)
        progress, num_slices = unfinished.work_done / work, -(-work // slice_work)
        batch.slices.append(
            ImageSlice(image.digest, progress, image if is_first else None, num_slices)
        )
        if unfinished.work_done == work:
            del self._unfinished[image.digest]
        return unfinished.work_done == work

    def sliced_work(self, images: Iterable[MediaSpan]) -> int:
        """The total work of those images that are not cached, and would take several steps."""
        works = (self._limits.work_of(image) for image in images if image not in self)
        return sum(work for work in works if work > (self._limits.work_per_slice or work))

    def touch(self, image: MediaSpan) -> None:
        if image in self:
            self._sizes.move_to_end(image.digest)

    def abandon(self, awaited: Iterable[bytes | None]) -> list[bytes]:
        """Drop the unfinished images that nobody waits for, and return their digests."""
        dropped = list(self._unfinished.keys() - awaited) if self._unfinished else []
        for digest in dropped:
            del self._unfinished[digest]
        return dropped

    def trim(self) -> list[bytes]:
        """Evict images until the cache is within its limit, and return their digests.

        The latest image stays however large it is, since a prefill may be halfway through it.
        """
        dropped = []
        while self.num_tokens > self._limits.cache_tokens and len(self._sizes) > 1:
            digest, size = self._sizes.popitem(last=False)
            self.num_tokens -= size
            dropped.append(digest)
        return dropped

    def clear(self) -> list[bytes]:
        """Drop every finished image, and return their digests."""
        dropped = list(self._sizes)
        self._sizes.clear()
        self.num_tokens = 0
        return dropped
