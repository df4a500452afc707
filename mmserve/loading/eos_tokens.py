"""Finds every token that ends an answer, without loading the tokenizer."""

from pathlib import Path
from typing import Any

from mmserve.loading.folder import read_chat_template, read_json

# Some checkpoints name these nowhere but in the chat template. They follow the template and not
# the family, since a fine-tune may take up another family's template.
_END_OF_TURN_TOKENS = ("<end_of_utterance>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")


def eos_token_ids(folder: Path, *configs: dict[str, Any]) -> set[int]:
    """Those that the configs name, the tokenizer's EOS, and the chat template's end of turn."""
    values = [
        config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None
    ]
    named = {i for value in values for i in (value if isinstance(value, list) else [value])}
    return named | _tokenizer_eos_ids(folder)


def _tokenizer_eos_ids(folder: Path) -> set[int]:
    settings = read_json(folder, "tokenizer_config.json")
    template = read_chat_template(folder) or ""
    names = {name for name in _END_OF_TURN_TOKENS if name in template}
    eos = settings.get("eos_token") or read_json(folder, "special_tokens_map.json").get("eos_token")
    if eos:
        names.add(eos["content"] if isinstance(eos, dict) else eos)
    added = settings.get("added_tokens_decoder") or {
        token["id"]: token for token in read_json(folder, "tokenizer.json").get("added_tokens", [])
    }
    return {int(token_id) for token_id, token in added.items() if token["content"] in names}
