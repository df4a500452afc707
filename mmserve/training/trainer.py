"""The training loop, and the checkpoint that lets it resume."""

import hashlib
import json
import random
import time
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from mmserve.config import ConfigError, TrainingOptions
from mmserve.training.answers import Answer, AnswerStore, Outline
from mmserve.training.network import TrainableHead
from mmserve.training.optimizer import Optimizer, bfloat16_autocast

CHECKPOINT_VERSION = 1
_SAVE_SECONDS = 60
_DEPTH_WEIGHT = 0.8
# An example counts for at least an eighth of its length, so long prompts cannot exhaust the memory.
_PROMPT_RATIO = 8
_WARM_UP, _COOL_DOWN = 0.02, 0.7  # shares of the run
_SINGLE_STEP_SHARE = 0.5  # the share of the run that drafts one token only, which costs far less


class Trainer:
    def __init__(
        self,
        head: TrainableHead,
        in_vocabulary: Tensor,
        store: AnswerStore,
        outlines: dict[str, Outline],
        options: TrainingOptions,
    ) -> None:
        self._head, self._in_vocabulary = head, in_vocabulary
        self._store, self._options = store, options
        self._optimizer = Optimizer(head)
        self._batches = _plan_batches(outlines, options)
        recipe = json.dumps([asdict(options), sorted(outlines)])
        self._recipe = hashlib.sha256(recipe.encode()).hexdigest()

    def train(self, checkpoint: Path) -> None:
        first = self._resume(checkpoint) if checkpoint.exists() else 0
        total, saved_at = len(self._batches), time.monotonic()
        with tqdm(desc="Training", total=total, initial=first, mininterval=1) as progress:
            for step in range(first, total):
                loss, accuracy = self._update(self._batches[step], (step + 0.5) / total)
                progress.set_postfix(
                    loss=f"{loss:.3f}", first_token=f"{accuracy:.1%}", refresh=False
                )
                progress.update()
                if step + 1 == total or time.monotonic() - saved_at >= _SAVE_SECONDS:
                    self._save(checkpoint, step + 1)
                    saved_at = time.monotonic()

    def _update(self, names: list[str], fraction_done: float) -> tuple[float, float]:
        answers = [self._store.load(name, self._head.lm_head.device) for name in names]
        max_depth = 1 if fraction_done < _SINGLE_STEP_SHARE else self._options.unroll_steps
        loss, accuracy = self._loss(answers, max_depth)
        self._head.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), 1.0)
        rate = min(fraction_done / _WARM_UP, 1, (1 - fraction_done) / _COOL_DOWN)
        self._optimizer.step(rate * self._options.learning_rate)
        return loss.item(), accuracy

    def _loss(self, answers: list[Answer], max_depth: int) -> tuple[Tensor, float]:
        """Cross-entropy against the target's whole distribution over the draft vocabulary."""
        final_states = torch.cat([answer.final_states for answer in answers]).float()
        teacher = F.linear(final_states, self._head.lm_head).softmax(dim=1)
        targets = torch.cat([answer.token_ids[answer.prompt_length + 1 :] for answer in answers])
        draftable = self._in_vocabulary[targets]
        losses, accuracy = [], 0.0
        with bfloat16_autocast(teacher.device):
            unrolled = list(self._head.unroll(answers, max_depth))
        for depth, (logits, has_root) in enumerate(unrolled):
            per_token = F.cross_entropy(logits, teacher, reduction="none")
            losses.append((per_token * (draftable & has_root)).mean() * _DEPTH_WEIGHT**depth)
            if not depth:
                agrees = logits.argmax(dim=1) == teacher.argmax(dim=1)
                accuracy = (agrees & draftable).float().mean().item()
        return torch.stack(losses).sum() / sum(_DEPTH_WEIGHT**i for i in range(max_depth)), accuracy

    def _save(self, checkpoint: Path, step: int) -> None:
        state = {
            "format_version": CHECKPOINT_VERSION,
            "recipe": self._recipe,
            "step": step,
            "head": self._head.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }
        partial = checkpoint.with_suffix(".partial")
        torch.save(state, partial)
        partial.replace(checkpoint)

    def _resume(self, checkpoint: Path) -> int:
        state = torch.load(checkpoint, self._head.lm_head.device, weights_only=True)
        if state["format_version"] > CHECKPOINT_VERSION:
            raise ConfigError(f"{checkpoint} was written by a newer mmserve")
        if state["recipe"] != self._recipe:
            raise ConfigError(
                f"{checkpoint} is of a run with other data or training options. Restore them, or "
                "delete that file to train anew; the recorded answers will be kept"
            )
        self._head.load_state_dict(state["head"])
        self._optimizer.load_state_dict(state["optimizer"])
        return int(state["step"])


def _plan_batches(outlines: dict[str, Outline], options: TrainingOptions) -> list[list[str]]:
    rng, names = random.Random(0), sorted(outlines)
    batches: list[list[str]] = []
    for _ in range(options.epochs):
        tokens = options.batch_tokens
        for name in rng.sample(names, len(names)):
            if tokens >= options.batch_tokens:
                batches.append([])
                tokens = 0
            batches[-1].append(name)
            tokens += max(len(outlines[name].targets), outlines[name].length // _PROMPT_RATIO)
    return batches
