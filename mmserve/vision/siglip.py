"""The SigLIP encoder under transformers' tensor names, which many VLMs use as their tower."""

from typing import Any

from mmserve.config import VisionConfig
from mmserve.layers.projection import Projection
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part
from mmserve.vision.layers import BlockNames, LayerNorm, Merger, load_blocks
from mmserve.vision.position_embedding import Interpolation, PositionEmbedding
from mmserve.vision.settings import activation
from mmserve.vision.tower import Tower


def siglip_config(vision: Any, **fields: Any) -> VisionConfig:
    """`vision` is transformers' vision config. `fields` are the rest of VisionConfig's."""
    return VisionConfig(
        hidden_size=vision.hidden_size,
        intermediate_size=vision.intermediate_size,
        num_layers=vision.num_hidden_layers,
        num_heads=vision.num_attention_heads,
        activation=activation(vision.hidden_act),
        norm_eps=vision.layer_norm_eps,
        patch_size=vision.patch_size,
        position_table_side=vision.image_size // vision.patch_size,
        **fields,
    )


class Siglip:
    """Loads the tensors under `prefix`. The family adds a merger that starts with `final_norm`."""

    def __init__(
        self, loader: Loader, config: VisionConfig, prefix: str, interpolation: Interpolation
    ) -> None:
        self._config, self._kernels = config, loader.kernels
        width, patch, embeddings = config.hidden_size, config.patch_size, f"{prefix}.embeddings"
        convolution = Part(f"{embeddings}.patch_embedding", width, (3, patch, patch))
        self._patch_embedding = Projection(loader, [convolution], bias=True)
        self._positions = PositionEmbedding(
            loader, config, f"{embeddings}.position_embedding", interpolation
        )
        names = BlockNames(
            prefix=f"{prefix}.encoder.layers",
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
            up=("mlp.fc1",),
            down="mlp.fc2",
        )
        self._blocks = load_blocks(loader, config, names)
        self.final_norm = LayerNorm(loader, f"{prefix}.post_layernorm", width, config.norm_eps)

    def tower(self, merger: Merger) -> Tower:
        embedding, positions = self._patch_embedding, self._positions
        return Tower(self._config, self._kernels, embedding, self._blocks, merger, positions)
