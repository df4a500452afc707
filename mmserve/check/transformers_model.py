"""transformers' model in float32, fed from a Prompt with no tokenizer or image processor.

It always runs on the host. So it shares no library with the GPU under test, never uses TF32, and
needs none of the card's memory.
"""

from typing import Any

import torch
from torch import Tensor

from mmserve.config import ModelConfig, VisionConfig
from mmserve.request import MediaSpan, Prompt


def load_transformers_model(config: ModelConfig) -> Any:
    import transformers

    kind: Any = transformers.AutoModelForCausalLM
    if config.vision:
        kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(config.path, dtype=torch.float32, local_files_only=True).eval()


@torch.no_grad()
def answer_logprobs(model: Any, config: ModelConfig, prompt: Prompt, answer: list[int]) -> Tensor:
    """[len(answer), vocabulary]: row i is the distribution that token i was drawn from."""
    token_ids = torch.tensor([[*prompt.token_ids, *answer][:-1]])
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    if vision := config.vision:
        if config.family == "idefics3":
            tiles = [_tile(vision, image) for image in prompt.images]
            inputs["pixel_values"] = torch.stack(tiles)[None]
        else:
            patches = torch.cat([_normalised(vision, image) for image in prompt.images])
            inputs["pixel_values"] = patches.repeat(1, 1, vision.temporal_patch_size).flatten(1)
            inputs["image_grid_thw"] = torch.tensor([image.grid for image in prompt.images])
            # From these, transformers works out the M-RoPE positions by itself.
            inputs["mm_token_type_ids"] = (token_ids == vision.image_token_id).int()
    logits: Tensor = model(**inputs, use_cache=False, logits_to_keep=len(answer)).logits
    return logits[0].double().log_softmax(-1)


def _normalised(vision: VisionConfig, image: MediaSpan) -> Tensor:
    mean, std = torch.tensor([vision.pixel_mean, vision.pixel_std])[:, :, None]
    return torch.from_numpy(image.pixels).sub(mean).div(std)


def _tile(vision: VisionConfig, image: MediaSpan) -> Tensor:
    """[3, height, width], from patches in token order."""
    merge, patch, (_, height, width) = vision.merge_size, vision.patch_size, image.grid
    shape = height // merge, width // merge, merge, merge, 3, patch, patch
    pixels = _normalised(vision, image).view(shape).permute(4, 0, 2, 5, 1, 3, 6)
    return pixels.reshape(3, height * patch, width * patch)
