"""The largest step that the scheduler can make, which sizes the memory plan and the CUDA graphs."""

from dataclasses import dataclass

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.engine.budgets import StepBudget
from mmserve.models.registry import vision_family
from mmserve.request_errors import RequestError
from mmserve.runner.graphs import padded_size, token_buckets
from mmserve.runner.loading import Model
from mmserve.spec.tree import DraftTreeConfig
from mmserve.vision.video_options import without_video_options

DecodeBatch = tuple[int, DraftTreeConfig]  # a padded batch size, and its draft trees


@dataclass(frozen=True)
class LargestStep:
    decode_batches: tuple[DecodeBatch, ...]  # all that can occur, with the most tokens first
    prefill_tokens: int
    prefill_buckets: tuple[int, ...]  # the token counts at which batches with prefills get a graph
    finished_prefills: int
    top_logprobs: int
    image_tokens: int  # in one image
    tower_tokens: int  # in one call of the tower, of several images
    context: int

    @property
    def decode_tokens(self) -> int:
        size, tree_config = self.decode_batches[0]
        return size * tree_config.num_tokens

    @property
    def graph_tokens(self) -> int:
        return max([self.decode_tokens, *self.prefill_buckets])

    @property
    def largest_of_each_tree(self) -> tuple[DecodeBatch, ...]:
        sizes: dict[DraftTreeConfig, int] = {}
        for size, tree_config in self.decode_batches:
            sizes.setdefault(tree_config, size)
        return tuple((size, tree_config) for tree_config, size in sizes.items())


def effective_tree_config(model: Model, tree_config: DraftTreeConfig) -> DraftTreeConfig:
    """The tree that the model's drafter really builds. Without a head, it is a chain."""
    return tree_config if model.head else tree_config.as_chain()


def decode_batches(
    model: Model, options: EngineOptions, budget: StepBudget
) -> tuple[DecodeBatch, ...]:
    policy, max_tokens = budget.draft_policy(options), budget.max_decode_tokens(options)
    batches = {
        (padded_size(batch_size), tree_config): None
        for batch_size in range(1, options.max_num_seqs + 1)
        for tree_config in (
            effective_tree_config(model, candidate) for candidate in policy.candidates(batch_size)
        )
        if batch_size == 1 or batch_size * tree_config.num_tokens <= max_tokens
    }
    return tuple(sorted(batches, key=lambda batch: -batch[0] * batch[1].num_tokens))


def largest_step(
    model: Model, options: EngineOptions, budget: StepBudget, context: int
) -> LargestStep:
    """`context` is the most tokens that a sequence can have, and so bounds an image too."""
    graph_tokens = min(budget.graph_tokens, budget.tokens) if budget.capturer else 0
    image_tokens = tower_tokens = 0
    if vision := model.config.vision:
        tower_tokens = budget.patches // vision.merge_size**2
        image_tokens = min(context, _max_image_tokens(model.config, options) or tower_tokens)
    return LargestStep(
        decode_batches=decode_batches(model, options, budget),
        prefill_tokens=budget.tokens,
        prefill_buckets=tuple(token_buckets(graph_tokens)),
        finished_prefills=min(options.max_num_seqs, budget.tokens),
        top_logprobs=options.max_top_logprobs,
        image_tokens=image_tokens,
        tower_tokens=tower_tokens,
        context=context,
    )


def _max_image_tokens(config: ModelConfig, options: EngineOptions) -> int | None:
    """None for a model with no image processor, such as the random ones of `mmserve check`."""
    if not any(config.path.glob("*processor_config.json")):
        return None
    try:
        # A video's frames are never larger than an image may be.
        image_options = without_video_options(options.mm_processor_kwargs or {})
        return vision_family(config).load_preprocessor(config, image_options).max_span_tokens
    except RequestError as error:
        raise ConfigError(f"mm_processor_kwargs: {error}") from None
