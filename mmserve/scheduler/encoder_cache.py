"""Which images are encoded when, and which are kept. The runner holds the tensors."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from mmserve.request import MediaSpan


@dataclass(frozen=True)
class EncoderLimits:
    """Work is counted in patches. A large image's patches count for more, by its attention."""

    work_per_step: int  # a step's first image may exceed it, if images are not sliced
    cache_tokens: int
    work_per_slice: int | None = None  # an image that is more work is encoded over several steps
    work_of: Callable[[MediaSpan], int] = attrgetter("num_patches")


@dataclass(frozen=True)
class ImageSlice:
    """Go on with an image until this share of it is done. Only the first slice has its pixels."""

    digest: bytes
    share: float
    image: MediaSpan | None
    num_slices: int  # that the image would take, with the encoder to itself


@dataclass
class EncoderPlan:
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
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # longest unused first
        self._unfinished: dict[bytes, _Unfinished] = {}
        self.num_tokens = 0

    def __contains__(self, image: MediaSpan) -> bool:
        return image.digest in self._sizes

    def prepare(self, image: MediaSpan, plan: EncoderPlan) -> bool:
        """Plan as much of the image as the step has room for. True if the step can read it."""
        if image not in self:
            work, most = self._limits.work_of(image), self._limits.work_per_slice
            if most and work > most:
                if not self._plan_slice(image, work, most, plan):
                    return False
            elif work > plan.work_left and plan.work_done:
                plan.work_left = 0  # so that no later image passes it
                return False
            else:
                plan.images.append(image)
                plan.spend(work)
            self._sizes[image.digest] = image.num_tokens
            self.num_tokens += image.num_tokens
        self.touch(image)
        return True

    def _plan_slice(self, image: MediaSpan, work: int, most: int, plan: EncoderPlan) -> bool:
        """True if it is the image's last."""
        if plan.work_left <= 0 or any(planned.digest == image.digest for planned in plan.slices):
            return False
        if is_first := image.digest not in self._unfinished:
            # Each holds its activations. Halving keeps their sum below twice the largest's.
            if any(2 * image.num_patches > u.num_patches for u in self._unfinished.values()):
                plan.may_begin_slicing = False  # or later images could keep it waiting for ever
            if not plan.may_begin_slicing:
                return False
            self._unfinished[image.digest] = _Unfinished(image.num_patches)
        progress = self._unfinished[image.digest]
        taken = min(most, plan.work_left, work - progress.work_done)
        progress.work_done += taken
        plan.spend(taken)
        share, count = progress.work_done / work, -(-work // most)
        plan.slices.append(ImageSlice(image.digest, share, image if is_first else None, count))
        if progress.work_done == work:
            del self._unfinished[image.digest]
        return progress.work_done == work

    def sliced_work(self, images: Iterable[MediaSpan]) -> int:
        """What is left to do for those of the images that take several steps."""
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
        """Drop digests down to the bound. The latest stays, however large: it may be half read."""
        dropped = []
        while self.num_tokens > self._limits.cache_tokens and len(self._sizes) > 1:
            digest, size = self._sizes.popitem(last=False)
            self.num_tokens -= size
            dropped.append(digest)
        return dropped

    def clear(self) -> list[bytes]:
        """Drop every finished image."""
        dropped = list(self._sizes)
        self._sizes.clear()
        self.num_tokens = 0
        return dropped
