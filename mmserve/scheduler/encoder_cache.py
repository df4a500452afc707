"""Which images' embeddings are kept. The runner holds the tensors, and follows the plan."""

from collections import OrderedDict

from mmserve.request import ImageSpan


class EncoderCache:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # longest unused first
        self.num_tokens = 0

    def __contains__(self, image: ImageSpan) -> bool:
        return image.digest in self._sizes

    def use(self, image: ImageSpan) -> None:
        if image not in self:
            self._sizes[image.digest] = image.num_tokens
            self.num_tokens += image.num_tokens
        self._sizes.move_to_end(image.digest)

    def trim(self) -> list[bytes]:
        """Drop digests down to the bound. The latest stays, however large: it may be half read."""
        dropped = []
        while self.num_tokens > self._max_tokens and len(self._sizes) > 1:
            digest, size = self._sizes.popitem(last=False)
            self.num_tokens -= size
            dropped.append(digest)
        return dropped

    def clear(self) -> list[bytes]:
        dropped = list(self._sizes)
        self._sizes.clear()
        self.num_tokens = 0
        return dropped
