"""One row of test data for each family. Adding a row puts the family under every check."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import transformers

from support.templates import XML_TOOLS_TEMPLATE

HIDDEN_SIZE = 96
TILE_SIZE = 64  # 8 x 8 patches, 16 tokens

_QWEN_TEMPLATE = """\
{% if messages[0].role != 'system' %}
{{ '<|im_start|>system\\nBe brief.<|im_end|>' }}
{% endif %}
{% for turn in messages %}
{{ '<|im_start|>' ~ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}
{% set pad = '<|video_pad|>' if part.type == 'video' else '<|image_pad|>' %}
{{ part.text if part.type == 'text' else '<|vision_start|>' ~ pad ~ '<|vision_end|>' -}}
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

# Like PaddleOCR-VL's, this one puts a message's images before its text.
_PADDLE_TEMPLATE = """\
<|begin_of_sentence|>{% for turn in messages %}
{{ turn.role | capitalize }}: {% for part in turn.content if part.type == 'image' %}
<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>{% endfor %}
{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}</s>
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


@dataclass(frozen=True)
class Vocabulary:
    """What a family adds to the tests' small byte-level vocabulary, and its chat template."""

    template: str
    named: dict[str, str]  # special tokens by role: bos, eos, pad
    special: tuple[str, ...] = ()
    ordinary: tuple[str, ...] = ()  # added, but not special
    adds_bos: bool = False


@dataclass(frozen=True)
class Row:
    """The differences from the small decoder in checkpoints.py, by transformers' names."""

    vocabulary: Vocabulary
    text: dict = field(default_factory=dict)  # for the decoder's config
    rope: dict = field(default_factory=dict)  # for its rope_parameters
    tied: bool = False
    # From here on, for a VLM.
    vision: dict | None = None
    settings: dict = field(default_factory=dict)  # beside text_config and vision_config
    token_settings: dict[str, str] = field(default_factory=dict)  # those that are a token's id
    processor: Callable | None = None  # takes the tokenizer and the chat template, as keywords
    takes_video: bool = False
    small_images: dict | None = None  # processor options, where the defaults give many tokens
    # How the published checkpoints differ from what transformers saves today:
    flat_config: bool = False  # no text_config, and min_pixels and max_pixels for the size
    published_names: dict[str, str] = field(default_factory=dict)  # tensors' prefixes
    unused_tensors: tuple[str, ...] = ()
    older_config: bool = True  # rope_theta and rope_scaling, and no layer_types
    published_experts: str = "fused"  # or "transposed", or "separate"
    mtp_experts: str | None = None  # set if it ships an MTP head: the layout of any experts there


def _qwen_processor(kind, video_kind, patch_size, **options):
    def build(**shared):
        token_area = (2 * patch_size) ** 2
        size = {"shortest_edge": 4 * token_area, "longest_edge": 1024 * token_area}
        images = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch_size, **options)
        videos = getattr(transformers, video_kind)(size=size)
        return getattr(transformers, kind)(image_processor=images, video_processor=videos, **shared)

    return build


def _tile_processor(name, tile=TILE_SIZE, **shared):
    sizes = {"size": {"longest_edge": 3 * tile}, "max_image_size": {"longest_edge": tile}}
    images = getattr(transformers, f"{name}ImageProcessor")(**sizes)
    if videos := getattr(transformers, f"{name}VideoProcessor", None):
        shared["video_processor"] = videos(**sizes)
    kind = getattr(transformers, f"{name}Processor")
    return kind(image_processor=images, image_seq_len=16, **shared)


def _paddle_processor(tokenizer, **shared):
    tokenizer._set_model_specific_special_tokens({"image_token": "<|IMAGE_PLACEHOLDER|>"})
    size = {"shortest_edge": 4 * 28**2, "longest_edge": 1024 * 28**2}
    images = transformers.PaddleOCRVLImageProcessor(
        size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    return transformers.PaddleOCRVLProcessor(image_processor=images, tokenizer=tokenizer, **shared)


def _without_tower(row):
    """As transformers saves a fine-tune on text, which has lost the MTP head too."""
    text = row.text | {"num_hidden_layers": 2, "layer_types": _layer_types("LF")}
    return Row(row.vocabulary, text, row.rope, older_config=False)


def _layer_types(letters):
    return [{"L": "linear_attention", "F": "full_attention"}[letter] for letter in letters]


_QWEN = Vocabulary(
    _CHATML_TEMPLATE,
    {"eos": "<|im_end|>", "pad": "<|endoftext|>"},
    ("<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    ("<think>", "</think>", "<tool_call>", "</tool_call>"),
)
_WIDE_HEADS = {"head_dim": 32, "num_attention_heads": 4}  # together wider than the hidden size
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_QWEN_TOWER = {"depth": 3, "num_heads": 4}
_LATER_QWEN_TOWER = _QWEN_TOWER | {
    "hidden_size": 64,
    "intermediate_size": 108,
    "out_hidden_size": HIDDEN_SIZE,
}
_SIGLIP = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}

_QWEN2_VL = Row(
    replace(_QWEN, template=_QWEN_TEMPLATE),
    rope={"mrope_section": [2, 3, 3]},
    tied=True,
    vision=_QWEN_TOWER | {"embed_dim": 64, "hidden_size": HIDDEN_SIZE, "mlp_ratio": 2},
    token_settings={
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    processor=_qwen_processor("Qwen2VLProcessor", "Qwen2VLVideoProcessor", 14),
    takes_video=True,
    flat_config=True,
    published_names={"model.visual.": "visual.", "model.language_model.": "model."},
)
_QWEN3_VL = Row(
    _QWEN2_VL.vocabulary,
    text=_WIDE_HEADS | {"num_hidden_layers": 3},
    rope={"mrope_section": [6, 5, 5], "mrope_interleaved": True},
    vision=_LATER_QWEN_TOWER | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]},
    token_settings=_QWEN2_VL.token_settings,
    processor=_qwen_processor(
        "Qwen3VLProcessor", "Qwen3VLVideoProcessor", 16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    ),
    takes_video=True,
)
_QWEN3_5 = replace(
    _QWEN3_VL,
    vocabulary=replace(_QWEN, template=XML_TOOLS_TEMPLATE),
    text=_WIDE_HEADS
    | {"num_hidden_layers": 4, "layer_types": _layer_types("LFLF"), "mtp_num_hidden_layers": 1}
    | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    rope={"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
    vision=_LATER_QWEN_TOWER | {"depth": 2, "num_position_embeddings": 49},
    older_config=False,
    mtp_experts="separate",
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    text=_QWEN3_5.text
    | _EXPERTS
    | {"shared_expert_intermediate_size": 56, "layer_types": _layer_types("LLFL")},
)
_IDEFICS3 = Row(
    Vocabulary(
        _IDEFICS_TEMPLATE,
        {"bos": "<|im_start|>", "eos": "<end_of_utterance>", "pad": "<|im_end|>"},
        (
            *("<global-img>", "<fake_token_around_image>", "<image>"),
            *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
        ),
    ),
    text={"model_type": "llama"},
    vision=_SIGLIP | {"image_size": TILE_SIZE, "patch_size": 8},
    settings={"scale_factor": 2},
    small_images={"size": {"longest_edge": 2 * TILE_SIZE}},
    token_settings={"image_token_id": "<image>"},
    processor=partial(_tile_processor, "Idefics3"),
)

# By model_type.
ROWS = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": replace(
        _QWEN2_VL,
        tied=False,
        vision=_LATER_QWEN_TOWER | {"window_size": 112, "fullatt_block_indexes": [1]},
        processor=_qwen_processor("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", 14),
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(
        _QWEN3_VL, text=_QWEN3_VL.text | _EXPERTS, published_experts="transposed"
    ),
    "qwen3_5": replace(_QWEN3_5, tied=True),
    "qwen3_5_moe": _QWEN3_5_MOE,
    "idefics3": _IDEFICS3,
    "smolvlm": replace(_IDEFICS3, processor=partial(_tile_processor, "SmolVLM"), takes_video=True),
    "paddleocr_vl": Row(
        Vocabulary(
            _PADDLE_TEMPLATE,
            {"eos": "</s>", "pad": "<unk>"},
            ("<|begin_of_sentence|>", "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"),
        ),
        text=_WIDE_HEADS | {"tie_word_embeddings": False},
        rope={"mrope_section": [4, 6, 6]},
        vision=_SIGLIP | {"image_size": 7 * 14 + 6, "patch_size": 14},
        token_settings={"image_token_id": "<|IMAGE_PLACEHOLDER|>"},
        processor=_paddle_processor,
        flat_config=True,
        published_names={
            "model.visual.": "visual.",
            "model.language_model.": "model.",
            "model.projector.": "mlp_AR.",
        },
        unused_tensors=(
            "visual.vision_model.head.probe",
            "visual.vision_model.embeddings.packing_position_embedding.weight",
        ),
    ),
    "llama": Row(
        Vocabulary(
            _LLAMA_TEMPLATE,
            {"bos": "<|begin_of_text|>", "eos": "<|eot_id|>", "pad": "<|end_of_text|>"},
            ("<|start_header_id|>", "<|end_header_id|>"),
            adds_bos=True,
        ),
        rope={"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ),
    "qwen2": Row(_QWEN),
    "qwen3": Row(_QWEN, text=_WIDE_HEADS, tied=True),
    "qwen3_moe": Row(
        _QWEN,
        text=_WIDE_HEADS
        | _EXPERTS
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False},
        published_experts="separate",
    ),
    "qwen3_5_text": _without_tower(_QWEN3_5),
    "qwen3_5_moe_text": _without_tower(_QWEN3_5_MOE),
}
