"""What the operator chose and what the checkpoint says, as plain data."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

PAGE_SIZE = 16
MAX_LORA_RANK = 512
MIB, GIB = 2**20, 2**30
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DRAFT_LIMITS = {"draft_steps": 16, "draft_topk": 16, "draft_tokens": 257}
_MAY_BE_ZERO = ("max_images", "max_videos")


class ConfigError(ValueError):
    """The engine cannot start with this model or these options."""


def option(default: Any, help: str, choices: tuple[str, ...] | None = None, short: str = "") -> Any:
    """A dataclass field that the command line turns into a flag."""
    return field(default=default, metadata={"help": help, "choices": choices, "short": short})


def check_fields(options: Any) -> None:
    for item in fields(options):
        value, choices = getattr(options, item.name), item.metadata.get("choices")
        if choices and value not in choices:
            raise ConfigError(f"{item.name} must be one of {', '.join(choices)}: {value!r}")
        is_count = item.type in (int, int | None) and value is not None
        least = 0 if item.name in _MAY_BE_ZERO else 1
        if is_count and (not isinstance(value, int) or value < least):
            wanted = "a positive integer" if least else "an integer, 0 or more"
            raise ConfigError(f"{item.name} must be {wanted}: {value!r}")


@dataclass(frozen=True)
class EngineOptions:
    """Each field is both a flag of `mmserve serve` and a keyword of `LLM`."""

    model: str
    served_model_name: str | None = option(None, "the name that clients use (default: MODEL)")
    model_aliases: tuple[str, ...] | None = option(None, "other names that clients may use")
    revision: str | None = option(None, "a hub model's branch, tag or commit (default: main)")
    download_dir: str | None = option(
        None, "where models, heads and adapters from the hub are kept (default: the hub's cache)"
    )
    device: str = option("auto", "auto takes a GPU if there is one", ("auto", "cpu", "cuda"))
    kernels: str = option("auto", "auto follows the device", ("auto", "cpu", "triton"))
    attention: str = option(
        "auto",
        "flashinfer needs a GPU and mmserve[flashinfer], and gives up the same-answer promise",
        ("auto", "flashinfer"),
    )
    dtype: str = option(
        "auto",
        "auto is bfloat16 on a GPU (float16 before Ampere); on a CPU it is float32, with matmuls "
        "in 16-bit integers on x86, or float16 with int8",
        _DTYPES,
    )
    kv_cache_dtype: str = option(
        "auto", "float32, bfloat16 or float16; auto follows dtype, and on a GPU they must agree"
    )
    tensor_parallel_size: int = option(1, "processes, each with a share of the model", short="tp")
    rank_timeout: float = option(60.0, "seconds after which a silent engine or rank is frozen")
    quantization: str = option(
        "none",
        "round 16-bit weights at load; a quantised checkpoint needs no flag",
        ("none", "int8", "int4"),
    )
    enforce_eager: bool = option(False, "launch each kernel by itself, without CUDA graphs")
    max_model_len: int | None = option(
        None, "tokens of prompt plus answer (default: the model's, cut to what fits on a GPU)"
    )
    max_num_seqs: int = option(256, "answers that run at once")
    max_num_batched_tokens: int | None = option(
        None, "tokens in one step (default: 512 on a CPU; 2048 to 8192 on a GPU, by its memory)"
    )
    max_total_tokens: int | None = option(
        None, "tokens in the KV pool (default: sized from free memory)"
    )
    max_recurrent_states: int | None = option(
        None,
        "for a hybrid model: one for each running answer, and the rest for the prefix cache's "
        "snapshots (default: sized from free memory)",
    )
    gpu_memory_utilization: float = option(0.9, "the share of the GPU's memory to use")
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, "processor options as JSON, such as max_pixels, do_image_splitting or fps"
    )
    chat_template: str | None = option(None, "a Jinja file, or a family's name such as qwen2-vl")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "the template's variables where a request sets none, such as enable_thinking"
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "the temperature, top_p, top_k or repetition_penalty to take as the checkpoint's"
    )
    allowed_special_tokens: str | None = option(
        None, "special tokens that messages may hold, such as <|box_start|>,<|box_end|>"
    )
    enable_prefix_caching: bool = option(True, "reuse the KV of earlier prompts and answers")
    max_cached_tokens: int | None = option(
        None, "on a CPU, the tokens of finished requests that the prefix cache may keep"
    )
    load_format: str = option("auto", "dummy uses seeded random weights", ("auto", "dummy"))
    draft: str = option(
        "auto",
        "none, ngram, or an EAGLE head's folder or hub name; auto takes the checkpoint's MTP head, "
        "else a bundled head that fits the model, else ngram",
    )
    draft_steps: int | None = option(None, "the longest draft (default: chosen step by step)")
    draft_topk: int | None = option(None, "the branches at each depth; 1 makes a chain")
    draft_tokens: int | None = option(None, "the tokens verified in a step, the root included")
    draft_image_embeddings: str = option(
        "placeholder",
        "what a head reads at an image: the image token's embedding, or the target's input",
        ("placeholder", "target"),
    )
    draft_positions: str = option(
        "auto",
        "how a head counts positions; auto is mrope if its config has mrope_section",
        ("auto", "index", "mrope"),
    )
    max_images: int = option(256, "images and pages of PDFs in one request")
    max_image_pixels: int = option(80_000_000, "pixels in one image, before it is resized")
    max_videos: int = option(16, "videos in one request")
    max_video_bytes: int = option(GIB, "the size of one video's file")
    max_video_seconds: float = option(3600.0, "the length of one video")
    max_video_pixels: int = option(40_000_000, "pixels in one frame, before it is resized")
    max_pdf_pages: int = option(64, "pages that are read from one PDF")
    decode_timeout: float = option(60.0, "processor seconds to decode one video or PDF")
    max_n: int = option(128, "choices in one request")
    max_stop_strings: int = option(64, "stop strings in one request")
    max_top_logprobs: int = option(20, "the highest top_logprobs")
    max_schema_bytes: int = option(262_144, "the size of one schema, regex, choice list or grammar")
    max_schema_depth: int = option(32, "schemas nested in one another")
    grammar_timeout: float = option(20.0, "processor seconds to compile one request's grammar")
    enable_lora: bool = option(False, "serve PEFT adapters beside the base model")
    lora_modules: dict[str, str] | None = option(None, "adapters to load at start")
    max_loras: int = option(8, "different adapters in one batch; others wait their turn")
    max_lora_rank: int = option(16, "the highest rank that an adapter may have")

    def __post_init__(self) -> None:
        for item in fields(self):  # options travel to the other ranks as JSON
            if isinstance(value := getattr(self, item.name), os.PathLike):
                object.__setattr__(self, item.name, os.fspath(value))
        check_fields(self)
        if self.kv_cache_dtype not in _DTYPES:
            why = "there is no fp8 KV cache, so " if "fp8" in str(self.kv_cache_dtype) else ""
            raise ConfigError(
                f"{why}kv_cache_dtype must be one of {', '.join(_DTYPES)}: {self.kv_cache_dtype!r}"
            )
        if self.max_total_tokens is not None and self.max_total_tokens < PAGE_SIZE:
            raise ConfigError(f"max_total_tokens must be at least one page of {PAGE_SIZE} tokens")
        for name, limit in _DRAFT_LIMITS.items():
            if (getattr(self, name) or 0) > limit:
                raise ConfigError(f"{name} must be at most {limit}")
            if getattr(self, name) and self.draft == "none":
                raise ConfigError(f"{name} has no use with draft none")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError("gpu_memory_utilization must be above 0 and at most 1")
        for name in ("grammar_timeout", "decode_timeout"):
            if not 0 < getattr(self, name) <= 3600:
                raise ConfigError(f"{name} must be above 0 and at most 3600")
        if not 0 < self.max_video_seconds <= 10**6:
            raise ConfigError("max_video_seconds must be above 0 and at most 1000000")
        if not 2 <= self.rank_timeout <= 3600:
            raise ConfigError("rank_timeout must be from 2 to 3600")
        for item in fields(self):
            is_object = item.type == dict[str, Any] | None
            if is_object and not isinstance(getattr(self, item.name), dict | None):
                raise ConfigError(f"{item.name} must be a JSON object")
        self._check_names()
        self._check_adapters()

    def _check_names(self) -> None:
        aliases = self.model_aliases or ()
        if not (isinstance(aliases, list | tuple) and all(isinstance(a, str) for a in aliases)):
            raise ConfigError(f"model_aliases must be a list of names: {aliases!r}")
        for name in ("revision", "download_dir"):
            value = getattr(self, name)
            if value is not None and not (value and isinstance(value, str)):
                raise ConfigError(f"{name} must be a string that is not empty: {value!r}")
        if self.download_dir:  # A replica has another working directory.
            folder = os.path.abspath(os.path.expanduser(self.download_dir))
            object.__setattr__(self, "download_dir", folder)

    @property
    def model_names(self) -> tuple[str, ...]:
        """All that a request may call the base model. Answers and metrics have the first."""
        names = self.served_model_name or self.model, *(self.model_aliases or ())
        return tuple(dict.fromkeys(names))

    def _check_adapters(self) -> None:
        if self.max_lora_rank > MAX_LORA_RANK:
            raise ConfigError(f"max_lora_rank must be at most {MAX_LORA_RANK}")
        if self.lora_modules is None:
            return
        if not isinstance(self.lora_modules, dict):
            raise ConfigError("lora_modules must map each adapter's name to its folder")
        if self.lora_modules and not self.enable_lora:
            raise ConfigError("lora_modules needs enable_lora")
        paths = {name: str(path) for name, path in self.lora_modules.items()}
        object.__setattr__(self, "lora_modules", paths)


@dataclass(frozen=True)
class TrainingOptions:
    """Each field is a flag of `mmserve draft train`."""

    epochs: int = option(4, "passes over the answers")
    draft_vocab_size: int = option(32000, "how many of the commonest tokens the head can draft")
    unroll_steps: int = option(3, "the depth of the drafts that it is trained on")
    learning_rate: float = option(6e-3, "at its peak")
    batch_tokens: int = option(2048, "answer tokens in one update")
    held_out: float = option(0.05, "the share of the pictures and text prompts kept for testing")

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 < self.learning_rate < 1:
            raise ConfigError("learning_rate must be above 0 and below 1")
        if not 0 < self.held_out < 1:
            raise ConfigError("held_out must be above 0 and below 1")


@dataclass(frozen=True)
class RopeConfig:
    inverse_frequencies: tuple[float, ...]  # rotary_dim / 2 float32 values, scaling applied
    axes: tuple[int, ...]  # each frequency's M-RoPE axis: 0 time, 1 height, 2 width
    amplitude: float = 1.0  # YaRN scales cos and sin

    @property
    def rotary_dim(self) -> int:
        """How many of a head's first dimensions rotate."""
        return 2 * len(self.axes)


@dataclass(frozen=True)
class DeltaNetConfig:
    """The sizes of a Gated DeltaNet layer. Value heads share key heads, in equal groups."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int  # the tokens that the convolution spans, the present one included

    @property
    def conv_width(self) -> int:
        """The channels that are convolved: q, k and v."""
        return 2 * self.num_key_heads * self.key_dim + self.output_width

    @property
    def output_width(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        """q, k, v, z, b and a."""
        return self.conv_width + self.output_width + 2 * self.num_value_heads

    @property
    def state_bytes(self) -> int:
        """One layer's for one sequence, in float32, with the convolution's last inputs."""
        return 4 * (self.key_dim * self.output_width + (self.conv_size - 1) * self.conv_width)


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    experts_per_token: int
    intermediate_size: int  # of one expert
    normalize: bool = True  # The chosen experts' weights are scaled to sum to 1.
    shared_intermediate_size: int = 0  # of the gated expert that every token uses, if there is one
    dense_layers: tuple[int, ...] = ()  # those that have a plain MLP instead


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope: RopeConfig
    max_positions: int
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_word_embeddings: bool = False
    output_gate: bool = False  # q_proj also gives a gate for the attention's output
    zero_centered_norms: bool = False  # RMSNorm multiplies by 1 + weight
    moe: MoeConfig | None = None
    delta_net: DeltaNetConfig | None = None
    recurrent_layers: tuple[int, ...] = ()  # those that have Gated DeltaNet in attention's place
    has_mtp_head: bool = False  # The checkpoint holds a draft head, under "mtp.".

    @property
    def num_attention_layers(self) -> int:
        return self.num_layers - len(self.recurrent_layers)

    def cache_index(self, layer: int) -> int:
        """The layer's index within its cache group: the recurrent layers, or the others."""
        recurrent_before = sum(other < layer for other in self.recurrent_layers)
        return recurrent_before if layer in self.recurrent_layers else layer - recurrent_before


@dataclass(frozen=True)
class VisionConfig:
    image_token_id: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    activation: str  # transformers' name
    norm_eps: float
    patch_size: int
    merge_size: int  # a token is a square of merge_size x merge_size patches
    pixel_mean: tuple[float, ...]  # per channel, on the scale of 0 to 255
    pixel_std: tuple[float, ...]
    temporal_patch_size: int = 1  # Qwen reads an image as this many equal frames
    tiled: bool = False  # every span is a square of position_table_side patches a side
    position_table_side: int = 0  # learned positions form a square with this side; 0 for none
    rope_theta: float = 0.0  # 0 for no rotary positions
    window_size: int = 0  # in tokens a side; 0 where every layer sees the whole image
    full_attention_layers: tuple[int, ...] = ()  # the layers that ignore the windows
    deepstack_layers: tuple[int, ...] = ()  # the i-th one's output is added after decoder layer i
    video_token_id: int | None = None  # set if a video's frames have a placeholder of their own
    time_positions_per_second: float = 0.0  # in a video's M-RoPE; 0 for one for each span

    @property
    def bytes_per_token(self) -> int:
        """Of an image's resized pixels."""
        return 3 * (self.patch_size * self.merge_size) ** 2

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The tokens whose embeddings the tower replaces."""
        return tuple(i for i in (self.image_token_id, self.video_token_id) if i is not None)


@dataclass(frozen=True)
class QuantizationGroup:
    """Layers that a checkpoint's config says are quantised alike."""

    code_type: str  # int4, int8 or fp8
    block: tuple[int, int]  # the outputs and the inputs that share a scale; 0 for all of them
    has_zero_points: bool
    targets: tuple[str, ...]  # regular expressions, matched at the start of a layer's stored name


@dataclass(frozen=True)
class QuantizationConfig:
    """A layer's own tensors show whether and how it is quantised. Only where there are none, as
    with random weights, does the first group that targets it say so.
    """

    method: str  # fp8, awq, gptq, gptq_v2 or compressed-tensors
    groups: tuple[QuantizationGroup, ...]
    ignored: tuple[str, ...] = ()  # like `targets`


@dataclass(frozen=True)
class ModelConfig:
    path: Path  # a local folder
    family: str  # transformers' model_type
    text_family: str  # that of a VLM's text_config, or else the same
    decoder: DecoderConfig
    vision: VisionConfig | None
    eos_token_ids: frozenset[int]
    default_sampling: dict[str, Any]  # its temperature, top_p, top_k and repetition_penalty
    quantization: QuantizationConfig | None = None
