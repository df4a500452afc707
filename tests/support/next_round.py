"""Checkpoints as a round of training leaves them: the same model, with every weight moved."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def next_round(source, folder, seed=0):
    shutil.copytree(source, folder)
    generator = torch.Generator().manual_seed(seed)
    for file in folder.glob("*.safetensors"):
        tensors = {
            name: (tensor * (1 + torch.randn(tensor.shape, generator=generator) / 8)).to(tensor)
            for name, tensor in load_file(source / file.name).items()
        }
        save_file(tensors, file, {"format": "pt"})
    return folder


def without_a_tower_tensor(source, folder):
    """The tower is read last, so a reload that wrote as it read would have changed the decoder."""
    next_round(source, folder, seed=99)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        kept = {name: tensor for name, tensor in tensors.items() if "merger.mlp.2" not in name}
        assert len(kept) < len(tensors)
        save_file(kept, file, {"format": "pt"})
    return folder
