"""Opens a model's tensors under its family's names, and checks that they were all read."""

from dataclasses import replace

from mmserve.config import ModelConfig
from mmserve.loading.folder import weight_files
from mmserve.loading.stored_weights import StoredWeights
from mmserve.models.registry import all_families


def open_weights(
    config: ModelConfig, shapes_only: bool = False
) -> tuple[ModelConfig, StoredWeights]:
    """The checkpoint's tensors, and its config as they correct it.

    As in transformers, a stored lm_head is used even if the config says tied. A PEFT merge that
    trained the head leaves that flag set. transformers also saves a fine-tune without the MTP head
    that its config names.
    """
    rename = all_families()[config.family].tensor_name
    weights = StoredWeights(weight_files(config.path), rename, config.quantization, shapes_only)
    if config.decoder.tie_word_embeddings and weights.has_layer("lm_head"):
        if "lm_head.weight" in weights:  # A saver that drops one of two tied tensors may keep this.
            weights.alias("embed_tokens.weight", "lm_head.weight")
        config = replace(config, decoder=replace(config.decoder, tie_word_embeddings=False))
    if config.decoder.has_mtp_head and not any(name.startswith("mtp.") for name in weights):
        config = replace(config, decoder=replace(config.decoder, has_mtp_head=False))
    return config, weights


def check_all_read(config: ModelConfig, weights: StoredWeights) -> None:
    families = (all_families()[name] for name in (config.family, config.text_family))
    weights.check_all_read(pattern for family in families for pattern in family.unused_tensors)
