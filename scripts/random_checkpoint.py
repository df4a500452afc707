"""Writes a checkpoint of Qwen2-VL-2B's shapes with random weights, for timing any server on it.

Its answers are nonsense, but cost what the real model's do. With --llama-cpp, it also writes
GGUF files: the decoder in f16 and in q8_0, and the tower in f16.
"""

import argparse
import json
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

DECODER = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "tie_word_embeddings": True,
}
TOWER = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4}

_PATCHES = {"patch_size": 14, "temporal_patch_size": 2}
_PROCESSOR = _PATCHES | {
    "processor_class": "Qwen2VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "merge_size": 2,
    "min_pixels": 4 * 28**2,
    "max_pixels": 16384 * 28**2,
    "image_mean": [0.5] * 3,
    "image_std": [0.25] * 3,
}
_NAMED_TOKENS = {
    "bos_token_id": "<|endoftext|>",
    "eos_token_id": "<|im_end|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_SPECIAL = ("<|im_start|>", *_NAMED_TOKENS.values())
_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The words of compare.py's prompts, which would otherwise take a token a letter. Ġ is a space.
_WORDS = "Story Ġsea Ġvoyage Describe Ġthis Ġimage Ġin Ġdetail Ġa assistant user"
_BYTES = 256


def write_checkpoint(folder: Path, decoder: dict[str, Any], tower: dict[str, Any]) -> None:
    """The layout is the published model's, which is the one that every server reads."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(decoder["vocab_size"])
    tokenizer.save_pretrained(folder)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _NAMED_TOKENS.items()}
    joint = {"hidden_size": decoder["hidden_size"], "in_chans": 3, "spatial_merge_size": 2}
    config = {
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "torch_dtype": "bfloat16",
        "vision_config": tower | _PATCHES | joint,
    }
    for name, content in ("config", config | decoder | ids), ("preprocessor_config", _PROCESSOR):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    save_file(_weights(folder), folder / "model.safetensors", {"format": "pt"})


def _tokenizer(size: int) -> Any:
    """Every id has a text, so that a server streams a chunk for each token."""
    tokens, merges = sorted(ByteLevel.alphabet()), []
    for word in _WORDS.split():
        for length in range(2, len(word) + 1):
            if word[:length] not in tokens:
                tokens.append(word[:length])
                merges.append((word[: length - 1], word[length - 1]))
    tokens += [f"Ġw{index}" for index in range(len(tokens), size - len(_SPECIAL))]
    return transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate([*tokens, *_SPECIAL])},
        merges=merges,
        eos_token=_NAMED_TOKENS["eos_token_id"],
        extra_special_tokens=list(_SPECIAL),
        chat_template=_TEMPLATE,
    )


def _weights(folder: Path) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        values = torch.empty(parameter.shape).uniform_(-1, 1, generator=generator)
        # Activations stay near 1, so that no server meets an overflow or a slow subnormal.
        if parameter.ndim > 1:
            values *= parameter[0].numel() ** -0.5
        else:
            values = 0.1 * values + name.endswith("weight")
        published = name.replace("model.visual.", "visual.").replace("language_model.", "")
        weights[published] = values.bfloat16()
    # Small logits keep greedy answers clear of part-characters and special tokens, which servers
    # hold back or hide.
    embedding = weights["model.embed_tokens.weight"]
    embedding[:_BYTES] /= 8
    embedding[-len(_SPECIAL) :] /= 8
    return weights


def write_ggufs(folder: Path, source: Path) -> None:
    """Runs llama.cpp's converter, which knows tokenizers by a hash and must be told of this one."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.qwenvl import Qwen2VLModel

    Qwen2VLModel.set_vocab = Qwen2VLModel._set_vocab_gpt2
    Qwen2VLModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
    converter = str(source / "convert_hf_to_gguf.py")
    for part, kind in ("model", "f16"), ("model", "q8_0"), ("mmproj", "f16"):
        flags = ["--outtype", kind, "--outfile", str(folder / f"{part}-{kind}.gguf")]
        flags += ["--mmproj"] if part == "mmproj" else []
        with mock.patch.object(sys, "argv", [converter, str(folder), *flags]):
            runpy.run_path(converter, run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="takes 4.4 GB, and 6.1 GB more for the GGUFs")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of convert_hf_to_gguf.py")
    arguments = parser.parse_args()
    write_checkpoint(arguments.folder, DECODER, TOWER)
    if arguments.llama_cpp:
        write_ggufs(arguments.folder, arguments.llama_cpp)


if __name__ == "__main__":
    main()
