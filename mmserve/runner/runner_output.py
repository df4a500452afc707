"""A group's results, back on the host."""

from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.request import Token
from mmserve.scheduler.sequence import Sequence


class RunnerOutput:
    def __init__(self, download: AsyncHostCopy) -> None:
        """Waits for the step."""
        counts, num_drafts, nodes, token_ids, self._logprobs = download.wait()
        self._counts, self._nodes, self._columns = counts.tolist(), nodes, token_ids
        self._token_ids = token_ids[:, :, 0].tolist()
        self.num_drafts: list[int] = num_drafts.tolist()

    def paths(self, count: int) -> list[list[int]]:
        """The accepted nodes of the first sequences."""
        if self._nodes.shape[1] == 1:
            return [[0]] * count
        return [
            path[:n] for path, n in zip(self._nodes[:count].tolist(), self._counts, strict=False)
        ]

    def tokens(self, place: int, sequence: Sequence) -> list[Token]:
        count, params = self._counts[place], sequence.request.params
        tokens = [Token(self._token_ids[place][0])]
        for level in range(1, count):
            tokens[-1].drafted = True
            tokens.append(Token(self._token_ids[place][level]))
        if params.logprobs:
            logprobs = self._logprobs[place, :, : 1 + params.top_logprobs].tolist()
            likeliest = self._columns[place, :, 1:].tolist()
            for token, (own, *others), ids in zip(tokens, logprobs, likeliest, strict=False):
                token.logprob, token.top_logprobs = own, tuple(zip(ids, others, strict=False))
        return tokens
