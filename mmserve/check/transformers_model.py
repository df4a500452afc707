"""transformers' model in float32, fed from a Prompt, with no tokenizer.

It always runs on the host. So it shares no library with the GPU under test, never uses TF32, and
needs none of the GPU's memory.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmserve.check.report import Skip
from mmserve.config import ModelConfig, VisionConfig
from mmserve.request import MediaSpan, Prompt


def transformers_knows(family: str) -> bool:
    """A bare checkout may find an older release than the one that mmserve requires."""
    from transformers import CONFIG_MAPPING

    return family in CONFIG_MAPPING


def load_transformers_model(config: ModelConfig, tensors: dict[str, Tensor] | None = None) -> Any:
    """`tensors` stand in for the checkpoint's, and are not quantised."""
    import transformers

    kind: Any = transformers.AutoModelForCausalLM
    if config.vision:
        kind = transformers.AutoModelForImageTextToText
    if tensors is None:
        return kind.from_pretrained(config.path, dtype=torch.float32, local_files_only=True).eval()
    settings = transformers.AutoConfig.from_pretrained(config.path, local_files_only=True)
    for level in settings, settings.get_text_config():
        for key in "quantization_config", "compression_config":
            vars(level).pop(key, None)
    with torch.device("meta"):  # Only a model's own class loads without a folder.
        kind = type(kind.from_config(settings))
    model, loaded = kind.from_pretrained(
        None, config=settings, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    if missing := loaded["missing_keys"]:
        raise Skip(f"transformers finds no {min(missing)} among the dequantised weights")
    return model.eval()


@torch.no_grad()
def answer_logprobs(model: Any, config: ModelConfig, prompt: Prompt, answer: list[int]) -> Tensor:
    """[len(answer), vocabulary]: row i is the distribution that token i was drawn from."""
    token_ids = torch.tensor([[*prompt.token_ids, *answer][:-1]])
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    if vision := config.vision:
        inputs |= _image_inputs(config.path, vision, prompt.images)
        if any(config.decoder.rope.axes):  # from these, transformers works out M-RoPE's positions
            inputs["mm_token_type_ids"] = (token_ids == vision.image_token_id).int()
    logits: Tensor = model(**inputs, use_cache=False, logits_to_keep=len(answer)).logits
    return logits[0].double().log_softmax(-1)


def _image_inputs(folder: Path, vision: VisionConfig, spans: Sequence[MediaSpan]) -> dict[str, Any]:
    """The checkpoint's own image processor normalises the pixels and lays them out."""
    from transformers import AutoImageProcessor

    images = [_image(vision, span) for span in spans]
    options: dict[str, Any] = {"do_resize": False, "input_data_format": "channels_first"}
    if vision.tiled:  # each span is a tile already
        tile = {"longest_edge": images[0].shape[1]}
        options |= {"do_image_splitting": False, "max_image_size": tile}
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    return dict(processor(images=images, return_tensors="pt", **options))


def _image(vision: VisionConfig, span: MediaSpan) -> Tensor:
    """[3, height, width], from patches in token order."""
    merge, patch, (_, height, width) = vision.merge_size, vision.patch_size, span.grid
    shape = height // merge, width // merge, merge, merge, 3, patch, patch
    pixels = torch.from_numpy(span.pixels).view(shape).permute(4, 0, 2, 5, 1, 3, 6)
    return pixels.reshape(3, height * patch, width * patch)
