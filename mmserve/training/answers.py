"""The model's own answers, with the hidden states that a head learns from. Each is one file."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor


@dataclass(frozen=True)
class Answer:
    """The fields' names are the keys in the stored file."""

    token_ids: Tensor  # prompt and answer
    features: Tensor  # the auxiliary hidden states, concatenated, of every token but the last
    final_states: Tensor  # the input of the target's lm_head, for the answer's tokens but the last

    @property
    def prompt_length(self) -> int:
        return len(self.features) - len(self.final_states)


@dataclass(frozen=True)
class Outline:
    """What can be read of an answer without loading its hidden states."""

    length: int  # of prompt and answer
    targets: Tensor  # what a head could have drafted: all of the answer's tokens but the first


class AnswerStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, name: str) -> bool:
        return self._file(name).exists()

    def save(self, name: str, answer: Answer) -> None:
        partial = self._file(name).with_suffix(".partial")
        save_file(asdict(answer), partial)
        partial.replace(self._file(name))

    def load(self, name: str, device: torch.device) -> Answer:
        return Answer(**load_file(self._file(name), device=str(device)))

    def outline(self, name: str) -> Outline:
        with safe_open(self._file(name), "pt") as tensors:
            count = tensors.get_slice("final_states").get_shape()[0]
            token_ids: Tensor = tensors.get_tensor("token_ids")
        return Outline(len(token_ids), token_ids[len(token_ids) - count :].clone())

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
