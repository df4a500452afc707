"""Reads a draft head's files, in any published layout, and checks that it fits its target."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmserve.config import ConfigError, DecoderConfig, EngineOptions, ModelConfig, RopeConfig
from mmserve.layers.decoder import FINAL_STATE
from mmserve.loading.folder import download, is_local_path, read_json
from mmserve.loading.rope_config import rope_config, rope_parameters
from mmserve.loading.stored_weights import StoredWeights
from mmserve.loading.transformers_config import config_errors
from mmserve.loading.weights import short_name

logger = logging.getLogger("mmserve")

FORMAT_VERSION = 1  # of the heads that mmserve writes; it stands under "mmserve" in config.json
BUNDLED_HEADS = Path(__file__).with_name("heads")
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_UNUSED_TENSORS = ("t2d", "d2t", "verifier_*")  # trainers save these for their own use
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_NOT_APPLIED = ("parallel_drafting", "eh_proj_before_attn", "use_mtp_layernorm")


@dataclass(frozen=True)
class HeadConfig:
    is_eagle3: bool
    layer: DecoderConfig  # its vocab_size is the head's own
    aux_hidden_layers: tuple[int, ...]
    flat_positions: bool  # it uses token indexes as positions, and not M-RoPE's
    placeholder_ids: tuple[int, ...]  # The head reads the target's input at these tokens.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    unused_tensors: tuple[str, ...] = ()  # glob patterns


def mtp_head_config(target: ModelConfig, options: EngineOptions) -> HeadConfig:
    """The head was trained with its target, on the same image embeddings and positions."""
    rope = target.decoder.rope
    if options.draft_positions == "index":
        rope = replace(rope, axes=(0,) * len(rope.axes))
    return HeadConfig(
        is_eagle3=False,
        layer=replace(target.decoder, num_layers=1, rope=rope, delta_net=None, recurrent_layers=()),
        aux_hidden_layers=(FINAL_STATE,),
        flat_positions=not any(rope.axes),
        placeholder_ids=target.vision.placeholder_ids if target.vision else (),
    )


def target_token_ids(
    weights: StoredWeights, draft_vocab_size: int, target_vocab_size: int
) -> Tensor:
    """The target's id for each of the head's. `d2t` holds the differences."""
    token_ids = torch.arange(draft_vocab_size)
    if "d2t" in weights and weights.shape("d2t") == token_ids.shape:
        token_ids += weights.get_any("d2t", draft_vocab_size).long()
    elif draft_vocab_size != target_vocab_size:
        raise ConfigError(f"its vocabulary of {draft_vocab_size} needs a d2t of that length")
    if token_ids.min() < 0 or token_ids.max() >= target_vocab_size:
        raise ConfigError(f"d2t points outside the target's vocabulary of {target_vocab_size}")
    return token_ids


def describe_target(target: ModelConfig) -> dict[str, Any]:
    """Saved with a head that mmserve trains, so that it is refused for another model."""
    sizes = ("vocab_size", "hidden_size", "num_layers")
    return {"family": target.family} | {name: getattr(target.decoder, name) for name in sizes}


def default_aux_hidden_layers(num_layers: int) -> tuple[int, ...]:
    return 2, num_layers // 2, num_layers - 3


def bundled_head(target: ModelConfig) -> Path | None:
    for file in sorted(BUNDLED_HEADS.glob("*/config.json")):
        if read_json(file.parent, file.name)["mmserve"]["target"] == describe_target(target):
            return file.parent
    return None


def find_head(name: str, download_dir: str | None = None) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.count("/") != 1 or is_local_path(name):
        raise ConfigError("it is none of auto, none, ngram, a folder and a hub name")
    for file in _WEIGHT_FILES:
        folder = download(name, ["config.json", file], download_dir=download_dir)
        if (folder / file).exists():
            break
    return folder


def read_head(
    folder: Path, target: ModelConfig, options: EngineOptions
) -> tuple[HeadConfig, StoredWeights]:
    config = read_json(folder, "config.json")
    if not config:
        raise ConfigError("it has no config.json")
    _check_provenance(config.get("mmserve", {}), target)
    file = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if not file:
        raise ConfigError(f"it has no {' or '.join(_WEIGHT_FILES)}")
    weights = StoredWeights([file], lambda name: short_name(name).replace("midlayer.", "layers.0."))
    if "fc.weight" not in weights or "layers.1.self_attn.q_proj.weight" in weights:
        raise ConfigError("it is not an EAGLE head, which has fc.weight and one layer")
    with config_errors("its config.json"):
        return _head_config(config, weights, target, options), weights


def _check_provenance(ours: dict[str, Any], target: ModelConfig) -> None:
    if ours.get("format_version", 0) > FORMAT_VERSION:
        raise ConfigError(f"its format version {ours['format_version']} needs a newer mmserve")
    for name, actual in describe_target(target).items():
        _require_equal(f"target's {name}", ours.get("target", {}).get(name, actual), actual)


def _require_equal(what: str, of_head: object, of_target: object) -> None:
    if of_head != of_target:
        raise ConfigError(f"its {what} is {of_head}, but the model's is {of_target}")


def _head_config(
    config: dict[str, Any], weights: StoredWeights, target: ModelConfig, options: EngineOptions
) -> HeadConfig:
    is_speculators = "transformer_layer_config" in config
    # Trainers put the same settings at different levels. The innermost counts.
    levels = config, config.get("transformer_layer_config"), config.get("eagle_config")
    settings = {k: v for level in levels if level for k, v in level.items() if v is not None}
    _warn_of_unapplied(settings, target)
    is_eagle3 = "layers.0.hidden_norm.weight" in weights
    hidden, vocab = settings["hidden_size"], target.decoder.vocab_size
    _require_equal("vocab_size", settings.get("vocab_size", vocab), vocab)
    if not (is_eagle3 and "embed_tokens.weight" in weights):
        _require_equal("hidden_size", hidden, target.decoder.hidden_size)
    aux_hidden_layers: tuple[int, ...] = (FINAL_STATE,)
    if is_eagle3:
        aux_hidden_layers = _aux_hidden_layers(config, target.decoder.num_layers)
        target_width = weights.shape("fc.weight")[1] // len(aux_hidden_layers)
        _require_equal("target's hidden_size", target_width, target.decoder.hidden_size)

    head_dim = settings.get("head_dim", hidden // settings["num_attention_heads"])
    attention = "layers.0.self_attn"
    layer = DecoderConfig(
        vocab_size=weights.shape("lm_head.weight")[0] if is_eagle3 else vocab,
        hidden_size=hidden,
        intermediate_size=settings["intermediate_size"],
        num_layers=1,
        num_heads=settings["num_attention_heads"],
        # From the tensors: published configs misstate the KV heads and leave out the biases.
        num_kv_heads=weights.shape(f"{attention}.k_proj.weight")[0] // head_dim,
        qkv_bias=f"{attention}.q_proj.bias" in weights,
        output_bias=f"{attention}.o_proj.bias" in weights,
        mlp_bias="layers.0.mlp.down_proj.bias" in weights,
        qk_norm=f"{attention}.q_norm.weight" in weights,
        head_dim=head_dim,
        rms_norm_eps=float(settings.get("rms_norm_eps", 1e-6)),
        rope=_rope(settings, head_dim, target, options.draft_positions),
        max_positions=target.decoder.max_positions,
    )
    if layer.num_heads % layer.num_kv_heads:
        raise ConfigError(f"its {layer.num_heads} heads cannot share {layer.num_kv_heads} KV heads")
    placeholder_ids: tuple[int, ...] = ()
    if options.draft_image_embeddings == "target" and target.vision:
        _require_equal("hidden_size", hidden, target.decoder.hidden_size)
        placeholder_ids = target.vision.placeholder_ids
    return HeadConfig(
        is_eagle3=is_eagle3,
        layer=layer,
        aux_hidden_layers=aux_hidden_layers,
        flat_positions=not any(layer.rope.axes),
        placeholder_ids=placeholder_ids,
        norm_before_residual=settings.get("norm_before_residual", is_speculators),
        norm_before_fc=settings.get("norm_before_fc", "input_norm.weight" in weights),
        fc_norm=settings.get("fc_norm", "fc_norm.0.weight" in weights),
        norm_output=any(settings.get(name) for name in ("norm_output", "return_hidden_post_norm")),
        # A setting that is not applied may bring tensors of its own, and has had its warning.
        unused_tensors=("*",) if any(map(settings.get, _NOT_APPLIED)) else _UNUSED_TENSORS,
    )


def _warn_of_unapplied(settings: dict[str, Any], target: ModelConfig) -> None:
    """A warning is enough, since the target verifies every draft."""
    names = [name for name in _NOT_APPLIED if settings.get(name)]
    if settings.get("hidden_act", "silu") not in ("silu", "swish"):
        names.append("hidden_act")
    # Qwen's configs state a window even when it is switched off.
    layer_types = settings.get("layer_types", ())
    slides = "sliding_attention" in layer_types or settings.get(
        "use_sliding_window", not layer_types
    )
    if slides and 0 < settings.get("sliding_window", 0) < target.decoder.max_positions:
        names.append("sliding_window")
    for name in names:
        logger.warning(
            "the draft head's %s=%s is not applied: fewer drafts may be accepted, and answers "
            "do not change",
            name,
            settings[name],
        )


def _aux_hidden_layers(config: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    """The layers whose inputs the head reads. Some settings count outputs, one layer earlier."""
    nested = config.get("eagle_config") or {}
    stated = [
        tuple(i + offset for i in ids)
        for ids, offset in (
            (config.get("aux_hidden_states_layer_ids"), 1),  # what AngelSlim trains on
            (config.get(AUX_LAYERS_KEY), 0),
            (nested.get(AUX_LAYERS_KEY), 1),
        )
        if ids
    ]
    aux_hidden_layers = stated[0] if stated else default_aux_hidden_layers(num_layers)
    if not all(i in range(num_layers + 1) for i in aux_hidden_layers):
        raise ConfigError(
            f"it reads layers {list(aux_hidden_layers)}, but the model has {num_layers}"
        )
    if len(set(stated)) > 1:
        logger.warning(
            "the draft head's lists of layer ids disagree; it is given the inputs of layers %s",
            list(aux_hidden_layers),
        )
    return aux_hidden_layers


def _rope(settings: dict[str, Any], head_dim: int, target: ModelConfig, mode: str) -> RopeConfig:
    context = {"original_max_position_embeddings": settings.get("max_position_embeddings", 2048)}
    values = context | rope_parameters(settings)
    interleaved = values.get("mrope_interleaved", False)
    rope = rope_config(values, head_dim, interleaved=interleaved, partial=True)
    if mode == "index":
        return replace(rope, axes=(0,) * len(rope.axes))
    if mode == "mrope" and not any(rope.axes):
        _require_equal("rotating head_dim", rope.rotary_dim, target.decoder.rope.rotary_dim)
        return replace(rope, axes=target.decoder.rope.axes)
    return rope
