"""Copies of a checkpoint with one thing changed."""

import json
import shutil

from safetensors.torch import load_file, save_file


def with_edited_tensor(source, folder, name, edit):
    """`edit` changes, in place, the one tensor whose name ends with `name`."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    (tensor,) = [tensor for key, tensor in tensors.items() if key.endswith(name)]
    edit(tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_generation_config(source, folder, **fields):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder
