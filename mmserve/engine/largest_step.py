"""The largest step that the scheduler can make. The memory plan, trial and graphs all follow it."""

from dataclasses import dataclass

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.engine.budgets import Budget
from mmserve.models.registry import vision_family
from mmserve.request import RequestError
from mmserve.runner.graphs import padded_size, token_buckets
from mmserve.runner.loading import Model
from mmserve.spec.tree import DraftTreeConfig

DecodeBatch = tuple[int, DraftTreeConfig]  # a padded number of streams, and their trees' shape


@dataclass(frozen=True)
class LargestStep:
    decode_batches: tuple[DecodeBatch, ...]  # all that can come, with the most rows first
    prefill_tokens: int
    prefill_buckets: tuple[int, ...]  # the padded sizes of passes with prefills that get a graph
    finished_prefills: int
    top_logprobs: int
    image_tokens: int  # in one image
    tower_tokens: int  # in one call of the tower, of several images
    context: int

    @property
    def stream_rows(self) -> int:
        size, shape = self.decode_batches[0]
        return size * shape.tokens

    @property
    def graph_rows(self) -> int:
        return max([self.stream_rows, *self.prefill_buckets])

    @property
    def largest_of_each_shape(self) -> tuple[DecodeBatch, ...]:
        sizes: dict[DraftTreeConfig, int] = {}
        for size, shape in self.decode_batches:
            sizes.setdefault(shape, size)
        return tuple((size, shape) for shape, size in sizes.items())


def drafted_shape(model: Model, shape: DraftTreeConfig) -> DraftTreeConfig:
    """What the model's drafter makes of a shape. Without a head, drafts are chains."""
    return shape if model.head else shape.as_chain()


def largest_step(model: Model, options: EngineOptions, budget: Budget, context: int) -> LargestStep:
    """`context` is the most tokens that a sequence can have, and so bounds an image too."""
    policy, most_rows = budget.shape_policy(options), budget.stream_rows(options)
    batches = {
        (padded_size(load), shape): None
        for load in range(1, options.max_num_seqs + 1)
        for shape in (drafted_shape(model, choice) for choice in policy.shapes(load))
        if load == 1 or load * shape.tokens <= most_rows
    }
    graph_tokens = min(budget.graph_tokens, budget.tokens) if budget.recorder else 0
    image_tokens = tower_tokens = 0
    if vision := model.config.vision:
        tower_tokens = budget.patches // vision.merge_size**2
        image_tokens = min(context, _max_image_tokens(model.config, options) or tower_tokens)
    return LargestStep(
        decode_batches=tuple(sorted(batches, key=lambda batch: -batch[0] * batch[1].tokens)),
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
        family = vision_family(config)
        return family.load_preprocessor(config, options.mm_processor_kwargs or {}).max_tokens
    except RequestError as error:
        raise ConfigError(f"mm_processor_kwargs: {error}") from None
