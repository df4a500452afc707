"""A batch's sampled tokens, read back on the host."""

from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.request import Token
from mmserve.sampling_params import SamplingParams


class RunnerOutput:
    def __init__(self, host_copy: AsyncHostCopy) -> None:
        """Blocks until the device has finished the step and copied its SamplerOutput."""
        num_new_tokens, num_drafts, self._nodes, token_ids, self._logprobs = host_copy.wait()
        self._num_new_tokens = num_new_tokens.tolist()
        self._sampled_ids, self._token_ids = token_ids[:, :, 0].tolist(), token_ids
        self.num_drafts: list[int] = num_drafts.tolist()

    def accepted_paths(self, num_seqs: int) -> list[list[int]]:
        """The accepted nodes of each sequence, without the batch's padding."""
        if self._nodes.shape[1] == 1:
            return [[0]] * num_seqs
        paths = self._nodes[:num_seqs].tolist()
        return [path[:length] for path, length in zip(paths, self._num_new_tokens, strict=False)]

    def tokens(self, index: int, params: SamplingParams) -> list[Token]:
        """The new tokens of the batch's sequence at this index."""
        tokens = [Token(self._sampled_ids[index][0])]
        for depth in range(1, self._num_new_tokens[index]):
            tokens[-1].drafted = True
            tokens.append(Token(self._sampled_ids[index][depth]))
        if params.logprobs:
            logprobs = self._logprobs[index, :, : 1 + params.top_logprobs].tolist()
            top_ids = self._token_ids[index, :, 1:].tolist()
            for token, (logprob, *top), ids in zip(tokens, logprobs, top_ids, strict=False):
                token.logprob, token.top_logprobs = logprob, tuple(zip(ids, top, strict=False))
        return tokens
