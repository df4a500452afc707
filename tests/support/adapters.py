"""Random LoRA adapters, written by PEFT itself."""

import zlib

import torch
import transformers


def load_base(model_folder):
    config = transformers.AutoConfig.from_pretrained(model_folder)
    has_vision = hasattr(config, "vision_config")
    auto = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_pretrained(model_folder, dtype=torch.float32)


def linear_layers(model):
    layers = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    if model.config.model_type == "qwen3_moe":  # There PEFT takes an MLP's names for the experts'.
        layers = [name for name in layers if ".mlp." not in name]
    return [name for name in layers if name != "lm_head"]


def write_adapter(model_folder, folder, seed=0, **lora_config):
    """By default it changes every linear layer but the LM head and routed experts."""
    import peft

    base = load_base(model_folder)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "|".join(linear_layers(base))}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings | lora_config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:  # PEFT starts with a B of zeros.
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                size = parameter[0].numel() ** -0.5 * (0.15 if "lora_B" in name else 1)
                parameter.normal_(std=size, generator=generator)
    model.save_pretrained(folder)
    return folder


def merge_into(model, adapter_folder):
    import peft

    return peft.PeftModel.from_pretrained(model, adapter_folder).merge_and_unload().eval()
