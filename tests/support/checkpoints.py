"""Small seeded checkpoints of every row in families.py, written by transformers' own classes."""

import copy
import json
import math
import re
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.families import HIDDEN_SIZE, ROWS

FAMILIES = tuple(ROWS)
VISION_FAMILIES = tuple(family for family, row in ROWS.items() if row.vision)
TEXT_FAMILIES = tuple(family for family, row in ROWS.items() if not row.vision)
MROPE_FAMILIES = tuple(family for family in VISION_FAMILIES if "mrope_section" in ROWS[family].rope)
VIDEO_FAMILIES = tuple(name for name, row in ROWS.items() if row.takes_video)
MTP_FAMILIES = tuple(family for family, row in ROWS.items() if row.mtp_experts)

CONTEXT = 4096

# Sharp attention, and layers that outweigh the embedding, keep greedy text out of short loops.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 2.5, "down_proj": 4.0}

_WORDS = (
    "the a an and of in is it to this that what image picture describe cat dog red blue one two "
    "user assistant system you are on with for story tell me about hello world"
)


def make_checkpoint(family: str, folder: Path, *, published_layout: bool = False, **sizes) -> Path:
    """Both layouts of a family hold the same weights, but for an MTP head.

    `sizes` go into the decoder's config."""
    folder.mkdir(parents=True, exist_ok=True)
    row = ROWS[family]
    tokenizer = _tokenizer(row.vocabulary)
    config = _config(family, row, tokenizer)
    config.get_text_config().update(sizes)
    auto = "AutoModelForImageTextToText" if row.vision else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config)
    _randomise(model.named_parameters(), zero_centred_norms="layer_types" in row.text)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=False)
    eos_token_ids = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    _write_json(folder / "generation_config.json", {"eos_token_id": eos_token_ids})
    if row.vision:
        processor = row.processor(tokenizer=tokenizer, chat_template=tokenizer.chat_template)
        processor.save_pretrained(folder)
    else:
        tokenizer.save_pretrained(folder)
    if published_layout:
        _publish_config(row, folder)
        _publish_processor(row, folder)
        _publish_weights(row, folder, model)
    return folder


def _tokenizer(added):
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

    backend.add_special_tokens([*added.named.values(), *added.special])
    backend.add_tokens(list(added.ordinary))
    if added.adds_bos:
        bos = added.named["bos"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=added.template,
        **{f"{role}_token": token for role, token in added.named.items()},
    )


def _config(family, row, tokenizer):
    text = {
        "vocab_size": len(tokenizer) + 11,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | row.rope,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
        **row.text,
    }
    if not row.vision:
        return transformers.AutoConfig.for_model(family, **text, tie_word_embeddings=row.tied)
    return transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=dict(row.vision),
        tie_word_embeddings=row.tied,
        **row.settings,
        **{name: tokenizer.convert_tokens_to_ids(t) for name, t in row.token_settings.items()},
    )


@torch.no_grad()
def _randomise(parameters, zero_centred_norms):
    """transformers' own initial weights are so small that every input gives the same text."""
    for name, parameter in parameters:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith("model.norm.weight"):
            values *= 0.25  # of both signs, or a tied model would repeat its input
        elif name.endswith("A_log"):
            values = values * 1.5 - 3  # so that some heads remember a whole prompt
        elif parameter.ndim == 1:
            values = values * 0.2 + name.endswith("weight")
        elif "pos_embed" in name or "position_embedding" in name:
            values *= 0.5
        elif ".experts." in name:
            values *= _GAINS.get(name.split(".")[-1], 1.0) / math.sqrt(parameter.shape[-1])
        elif "embed_tokens" not in name and "lm_head" not in name:
            values *= _GAINS.get(name.split(".")[-2], 1.0) / math.sqrt(parameter[0].numel())
        if zero_centred_norms and "norm" in name and not re.search("visual|linear_attn", name):
            values -= 1
        parameter.copy_(values)


def mtp_modules(model):
    """A seeded MTP head, made of transformers' own layers, though transformers has no such head."""
    target = model.model.language_model
    hidden, index = target.config.hidden_size, target.config.layer_types.index("full_attention")
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    head = torch.nn.ModuleDict({name: copy.deepcopy(target.norm) for name in norms})
    head["fc"] = torch.nn.Linear(2 * hidden, hidden, bias=False)
    head["layers"] = torch.nn.ModuleList([copy.deepcopy(target.layers[index])])
    _randomise(head.named_parameters("mtp"), zero_centred_norms=True)
    return head.to(torch.bfloat16)


def _in_layout(module, experts, prefix=""):
    """A module's tensors, with any experts as a published checkpoint holds them."""
    tensors = {}
    for name, parameter in module.named_parameters(prefix):
        if ".experts." not in name or experts == "fused":
            tensors[name] = parameter.detach()
        elif experts == "transposed":
            tensors[name] = parameter.detach().mT.contiguous()
        else:
            path, kind = name.rsplit(".", 1)
            kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for expert, weight in enumerate(parameter.detach()):
                for kind, part in zip(kinds, weight.chunk(len(kinds)), strict=True):
                    tensors[f"{path}.{expert}.{kind}.weight"] = part.clone()
    return tensors


def _publish_config(row, folder):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if row.older_config:
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope.pop("rope_theta")
        text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
        text.pop("layer_types", None)
    if "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    config["torch_dtype"] = config.pop("dtype")
    config.get("vision_config", {}).pop("rope_parameters", None)
    if row.flat_config:
        config = config.pop("text_config") | config
        vision = config["vision_config"]
        del vision["model_type"], vision["hidden_act"]
        if "in_channels" in vision:  # Qwen's older names
            vision["in_chans"] = vision.pop("in_channels")
            config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    _write_json(folder / "config.json", config)


def _publish_processor(row, folder):
    template = {"chat_template": (folder / "chat_template.jinja").read_text()}
    (folder / "chat_template.jinja").unlink()
    if not row.vision:
        file = folder / "tokenizer_config.json"
        _write_json(file, json.loads(file.read_text()) | template)
        return
    _write_json(folder / "chat_template.json", template)
    processor = json.loads((folder / "processor_config.json").read_text())
    images = processor.pop("image_processor") | {"processor_class": processor["processor_class"]}
    processor.pop("video_processor", None)
    if row.flat_config:
        size = images.pop("size")
        images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    _write_json(folder / "preprocessor_config.json", images)
    _write_json(folder / "processor_config.json", processor)


def _publish_weights(row, folder, model):
    tensors = _in_layout(model, row.published_experts)
    if row.mtp_experts:
        tensors |= _in_layout(mtp_modules(model), row.mtp_experts, "mtp")
    for saved, published in row.published_names.items():
        tensors = {name.replace(saved, published): tensor for name, tensor in tensors.items()}
    tensors |= {name: torch.ones(2) for name in row.unused_tensors}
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
