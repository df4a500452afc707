"""Decides the flags whose meaning depends on the checkpoint, or on other options.

A check gets the flag's value. It returns the reason for the log, or raises Mismatch.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.reply_format import HERMES, LLAMA, XML

if TYPE_CHECKING:
    from mmserve.inputs.template import ChatTemplate

# vLLM's and SGLang's names for the formats that we read.
TOOL_PARSERS = {
    HERMES: "hermes qwen qwen25 qwen3_json",
    LLAMA: "llama3_json llama3 llama4_json",
    XML: "qwen3_coder qwen3_xml",
}
QUANTIZATION_METHODS = {
    "awq": "awq awq_marlin auto_awq moe_wna16",
    "gptq": "gptq gptq_marlin auto_gptq moe_wna16",
    "fp8": "fp8",
    "compressed-tensors": "compressed-tensors compressed_tensors w8a8_int8 w8a8_fp8",
}


class Mismatch(ConfigError):
    """The flag asks for something other than what would be served."""


class ServedModel:
    """Reads the checkpoint's small files, if a check asks for them."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options

    @cached_property
    def config(self) -> ModelConfig:
        from mmserve.models.model_config import model_config_for

        return model_config_for(self.options, with_weights=False)

    @cached_property
    def template(self) -> "ChatTemplate | None":
        from mmserve.inputs.template import ChatTemplate, find_template
        from mmserve.inputs.tokenizer import Tokenizer
        from mmserve.models.registry import find_text_family

        config = self.config
        if (source := find_template(config, self.options.chat_template)) is None:
            return None
        return ChatTemplate(source, Tokenizer(config.path), find_text_family(config.text_family))


def tool_parser(model: ServedModel, name: str) -> str:
    if not model.template:
        return "this model has no chat template, so it gets no tools"
    names = TOOL_PARSERS[model.template.call_format].split()
    if name.lower() not in names:
        # No token depends on the parser, and the wrong one could only miss the model's calls.
        return f"this model writes calls for another parser, {names[0]}, and they are read that way"
    return "that is this model's format, and tool calls are always parsed"


def reasoning_parser(model: ServedModel, _: str) -> str:
    if model.template and model.template.supports_thinking:
        return "this model's <think> block is always returned as reasoning"
    return "this model's chat template has no <think> block, so a whole answer is content"


def quantization(model: ServedModel, name: str) -> str:
    if not model.config.quantization:
        raise Mismatch(
            "this checkpoint is not quantised. Serve one that is, or round this one at load with "
            "--quantization int8 or int4"
        )
    method = model.config.quantization.method.removesuffix("_v2")
    if name.lower() not in QUANTIZATION_METHODS[method].split():
        raise Mismatch(f"this checkpoint is in {method}. Leave the flag out")
    return f"the checkpoint's config says that it is in {method}"


def tokenizer(model: ServedModel, name: str) -> str:
    given, served = (Path(each).expanduser().resolve() for each in (name, model.options.model))
    if given != served:
        raise Mismatch(
            "only the checkpoint's own tokenizer is used. Put the other's files in a copy of the "
            "model's folder, and serve that"
        )
    return "the checkpoint's own tokenizer is always used"


def tokenizer_revision(model: ServedModel, revision: str) -> str:
    if revision != (model.options.revision or "main"):
        raise Mismatch("the tokenizer comes from the same commit as the weights: use --revision")
    return "the tokenizer comes from the same commit as the weights"


def draft_head(model: ServedModel, _: str) -> str:
    draft = model.options.draft
    if draft in ("none", "ngram"):
        raise Mismatch(f"it needs a head, and another flag makes the drafter {draft}")
    if draft == "auto":
        return "no head is named, so the drafter is an MTP head, else a bundled one, else ngram"
    return "the head's files say which kind it is"
