"""Small seeded checkpoints of every family, written by transformers' own classes."""

import json
import math
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

QWEN_VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
VISION_FAMILIES = (*QWEN_VISION_FAMILIES, "idefics3")
TEXT_FAMILIES = ("llama", "qwen2", "qwen3")
FAMILIES = VISION_FAMILIES + TEXT_FAMILIES

CONTEXT = 4096
HIDDEN_SIZE = 96
TILE_SIZE = 64  # Idefics3's: 8 x 8 patches, 16 tokens

# Sharp attention, and layers that outweigh the embedding, keep greedy text out of short loops.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 2.5, "down_proj": 4.0}

_WORDS = (
    "the a an and of in is it to this that what image picture describe cat dog red blue one two "
    "user assistant system you are on with for story tell me about hello world"
)

_QWEN_TEMPLATE = """\
{% if messages[0].role != 'system' %}
{{ '<|im_start|>system\\nBe brief.<|im_end|>' }}
{% endif %}
{% for turn in messages %}
{{ '<|im_start|>' ~ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}
{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' -}}
{% endfor %}{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""

# Like the first SmolVLM template, this one reads only lists of parts.
_IDEFICS_TEMPLATE = """\
<|im_start|>{% for turn in messages %}
{{ turn.role | capitalize }}: {% for part in turn.content %}
{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}
{% endfor %}<end_of_utterance>
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""

# These two read only strings: one fails on a list, and the other prints it.
_CHATML_TEMPLATE = """\
{% for turn in messages %}
{{ '<|im_start|>' + turn.role + '\\n' + turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""

_LLAMA_TEMPLATE = """\
{{ bos_token }}{% for turn in messages %}
<|start_header_id|>{{ turn.role }}<|end_header_id|>

{{ turn.content | trim }}<|eot_id|>{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}"""


def make_checkpoint(family: str, folder: Path, *, published_layout: bool = False, **sizes) -> Path:
    """Both layouts of a family hold the same weights. `sizes` go into the decoder's config."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(family)
    config = _config(family, tokenizer)
    config.get_text_config().update(sizes)
    auto = "AutoModelForImageTextToText" if family in VISION_FAMILIES else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config)
    _randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=False)
    eos_token_ids = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    _write_json(folder / "generation_config.json", {"eos_token_id": eos_token_ids})
    if family in VISION_FAMILIES:
        _processor(family, tokenizer).save_pretrained(folder)
    else:
        tokenizer.save_pretrained(folder)
    if published_layout:
        _publish_config(family, folder)
        _publish_processor(family, folder)
        _publish_weights(family, folder, model)
    return folder


def _tokenizer(family):
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    # Ġ and Ċ are a space and a newline in the byte-level alphabet.
    for word in [*(f"Ġ{word}" for word in _WORDS.split()), "user", "assistant", "ĊĊ"]:
        for length in range(2, len(word) + 1):
            if word[:length] not in vocabulary:
                vocabulary[word[:length]] = len(vocabulary)
                merges.append((word[: length - 1], word[length - 1]))
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()

    if family == "llama":
        named = {"bos": "<|begin_of_text|>", "eos": "<|eot_id|>", "pad": "<|end_of_text|>"}
        others = ["<|start_header_id|>", "<|end_header_id|>"]
        template = _LLAMA_TEMPLATE
    elif family == "idefics3":
        named = {"bos": "<|im_start|>", "eos": "<end_of_utterance>", "pad": "<|im_end|>"}
        others = ["<global-img>", "<fake_token_around_image>", "<image>"]
        others += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
        template = _IDEFICS_TEMPLATE
    else:
        named = {"eos": "<|im_end|>", "pad": "<|endoftext|>"}
        others = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>"]
        others += ["<|image_pad|>", "<|video_pad|>"]
        template = _QWEN_TEMPLATE if family in VISION_FAMILIES else _CHATML_TEMPLATE
    backend.add_special_tokens([*named.values(), *others])
    if family.startswith("qwen"):
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if family == "llama":
        bos = named["bos"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        **{f"{role}_token": token for role, token in named.items()},
    )


def _config(family, tokenizer):
    token_id = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    text = {
        "vocab_size": len(tokenizer) + 11,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 160,
        "num_hidden_layers": 3 if family == "qwen3_vl" else 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    if family in ("qwen3", "qwen3_vl"):
        text |= {"head_dim": 32, "num_attention_heads": 4}  # wider than the hidden size
    if family == "llama":
        rope |= {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    tied = {"tie_word_embeddings": family in ("qwen2_vl", "qwen3")}
    if family in TEXT_FAMILIES:
        return transformers.AutoConfig.for_model(family, **text, **tied)
    if family == "idefics3":
        vision = {"hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 4, "image_size": TILE_SIZE, "patch_size": 8}
        return transformers.Idefics3Config(
            text_config=text | {"model_type": "llama"},
            vision_config=vision,
            image_token_id=token_id("<image>"),
            scale_factor=2,
        )

    vision = {"depth": 3, "num_heads": 4}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 64, "hidden_size": HIDDEN_SIZE, "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": 64, "intermediate_size": 108, "out_hidden_size": HIDDEN_SIZE}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 112, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        vision |= {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]}
        rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    else:
        rope |= {"mrope_section": [2, 3, 3]}
    return transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=vision,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        **tied,
    )


@torch.no_grad()
def _randomise(model):
    """transformers' own initial weights are so small that every input gives the same text."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith("model.norm.weight"):
            values *= 0.25  # of both signs, or a tied model would repeat its input
        elif parameter.ndim == 1:
            values = values * 0.2 + name.endswith("weight")
        elif "pos_embed" in name or "position_embedding" in name:
            values *= 0.5
        elif "embed_tokens" not in name and "lm_head" not in name:
            values *= _GAINS.get(name.split(".")[-2], 1.0) / math.sqrt(parameter[0].numel())
        parameter.copy_(values)


def _processor(family, tokenizer):
    shared = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 3 * TILE_SIZE}, max_image_size={"longest_edge": TILE_SIZE}
        )
        return transformers.Idefics3Processor(image_processor=images, image_seq_len=16, **shared)
    options = {"patch_size": 14}
    videos = transformers.Qwen2VLVideoProcessor
    if family == "qwen3_vl":
        options = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        videos = transformers.Qwen3VLVideoProcessor
    token_area = (2 * options["patch_size"]) ** 2
    size = {"shortest_edge": 4 * token_area, "longest_edge": 1024 * token_area}
    processor = {
        "qwen2_vl": transformers.Qwen2VLProcessor,
        "qwen2_5_vl": transformers.Qwen2_5_VLProcessor,
        "qwen3_vl": transformers.Qwen3VLProcessor,
    }[family]
    images = transformers.Qwen2VLImageProcessor(size=size, **options)
    return processor(image_processor=images, video_processor=videos(), **shared)


def _publish_config(family, folder):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope.pop("rope_theta")
    text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    text.pop("layer_types", None)
    config["torch_dtype"] = config.pop("dtype")
    config.get("vision_config", {}).pop("rope_parameters", None)
    if family in ("qwen2_vl", "qwen2_5_vl"):
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config = config.pop("text_config") | config
        vision = config["vision_config"]
        vision["in_chans"] = vision.pop("in_channels")
        del vision["model_type"], vision["hidden_act"]
    _write_json(folder / "config.json", config)


def _publish_processor(family, folder):
    template = {"chat_template": (folder / "chat_template.jinja").read_text()}
    (folder / "chat_template.jinja").unlink()
    if family in TEXT_FAMILIES:
        file = folder / "tokenizer_config.json"
        _write_json(file, json.loads(file.read_text()) | template)
        return
    _write_json(folder / "chat_template.json", template)
    processor = json.loads((folder / "processor_config.json").read_text())
    images = processor.pop("image_processor") | {"processor_class": processor["processor_class"]}
    processor.pop("video_processor", None)
    if family in ("qwen2_vl", "qwen2_5_vl"):
        size = images.pop("size")
        images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    _write_json(folder / "preprocessor_config.json", images)
    _write_json(folder / "processor_config.json", processor)


def _publish_weights(family, folder, model):
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
    if family in ("qwen2_vl", "qwen2_5_vl"):
        tensors = {
            name.replace("model.visual.", "visual.").replace("language_model.", ""): tensor
            for name, tensor in tensors.items()
        }
    (folder / "model.safetensors").unlink()
    weight_map = {}
    for shard in range(2):
        file, names = f"model-{shard + 1:05}-of-00002.safetensors", list(tensors)[shard::2]
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _write_json(file, value):
    file.write_text(json.dumps(value, indent=2))
