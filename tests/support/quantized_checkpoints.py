"""Quantised copies of a checkpoint. Each format's own tool packs the layers, and unpacks them for
the twin that transformers runs, so no code of ours is on the other side of a comparison.
"""

import functools
import gc
import json
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from safetensors.torch import load, load_file, save, save_file
from torch.nn import functional as F

# As in published checkpoints, the gates of a recurrent layer stay as they are.
_NOT_QUANTIZED = re.compile(r"embed|lm_head|mlp\.gate$|shared_expert_gate|in_proj_[ab]|mtp\.fc")


@dataclass(frozen=True)
class CompressedTensors:
    layout: str
    weights: dict
    activations: dict | None = None

    @property
    def _scheme(self):
        from compressed_tensors.quantization import QuantizationScheme

        return QuantizationScheme(
            targets=["Linear"], weights=self.weights, input_activations=self.activations
        )

    @property
    def _compressor(self):
        from compressed_tensors.compressors import BaseCompressor

        return BaseCompressor.get_value_from_registry(self.layout)

    def config(self, ignored):
        from compressed_tensors.quantization import QuantizationConfig

        groups = {"group_0": self._scheme}
        config = QuantizationConfig(config_groups=groups, format=self.layout, ignore=ignored)
        return config.model_dump(mode="json")

    def pack(self, weight):
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme, (out, width) = self._scheme, weight.shape
        rows, columns = {
            "tensor": (out, width),
            "channel": (1, width),
            "group": (1, scheme.weights.group_size),
            "block": scheme.weights.block_structure,
        }[scheme.weights.strategy]
        if rows == 1 and width % columns:
            return None
        blocks = F.pad(weight, (0, -width % columns, 0, -out % rows))
        blocks = blocks.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        limits = blocks.amin((1, 3)), blocks.amax((1, 3))
        if scheme.weights.strategy == "tensor":
            limits = [limit.flatten() for limit in limits]
        scale, zero_point = calculate_qparams(*limits, scheme.weights)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        if self.activations and not self.activations.get("dynamic"):
            state["input_scale"] = torch.tensor([0.02])
        return self._compressor.compress(state, scheme)

    def unpack(self, tensors):
        exact = tensors | {"weight_scale": tensors["weight_scale"].float()}
        return self._compressor.decompress(exact, self._scheme)["weight"]


@dataclass(frozen=True)
class Fp8:
    """The codes and scales of compressed-tensors, under this format's names."""

    block: list | None

    @property
    def _tool(self):
        shape = {"strategy": "block", "block_structure": self.block}
        return CompressedTensors("float-quantized", _FP8 | (shape if self.block else _TENSOR))

    def config(self, ignored):
        config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        return config | {"weight_block_size": self.block, "modules_to_not_convert": ignored}

    def pack(self, weight):
        tensors = self._tool.pack(weight.float())
        scale = tensors.pop("weight_scale")
        if self.block:
            return tensors | {"weight_scale_inv": scale}
        return tensors | {"weight_scale": scale[0], "input_scale": torch.tensor(0.02)}

    def unpack(self, tensors):
        scale = tensors.get("weight_scale_inv", tensors.get("weight_scale"))
        return self._tool.unpack({"weight": tensors["weight"], "weight_scale": scale})


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int

    def config(self, ignored):
        config = {"quant_method": "gptq", "bits": self.bits, "group_size": self.group_size}
        dynamic = {f"-:{re.escape(name)}$": {} for name in ignored}
        return config | {"sym": False, "desc_act": False, "dynamic": dynamic}

    def _layer(self, out, width):
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        return QuantLinear(self.bits, self.group_size, width, out, bias=False)

    def pack(self, weight):
        if not (ranges := _ranges(weight, self.bits, self.group_size)):
            return None
        layer = self._layer(*weight.shape)
        layer.pack(_linear(weight), *ranges, device="cpu")
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // layer.group_size
        return layer.state_dict() | {"g_idx": groups}

    def unpack(self, tensors):
        width = len(tensors["g_idx"])
        layer = self._layer(tensors["qweight"].shape[1], width)
        layer.load_state_dict(tensors, strict=False)
        return layer.float()(torch.eye(width)).T


@dataclass(frozen=True)
class Awq:
    group_size: int

    def config(self, ignored):
        config = {"quant_method": "awq", "bits": 4, "group_size": self.group_size}
        return config | {"zero_point": True, "version": "GEMM", "modules_to_not_convert": ignored}

    def pack(self, weight):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM

        if not (ranges := _ranges(weight, 4, self.group_size)):
            return None
        scales, zeros = (values.T.contiguous() for values in ranges)
        return WQLinear_GEMM.from_linear(
            _linear(weight), 4, self.group_size, scales=scales, zeros=zeros, device="cpu"
        ).state_dict()

    def unpack(self, tensors):
        from auto_round.export.export_to_awq.utils import dequantize_gemm

        packed = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
        return dequantize_gemm(*packed, 4, self.group_size).T


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
    return linear


def _ranges(weight, bits, group_size):
    """Each group's scale and zero point, if the packer takes this shape."""
    out, width = weight.shape
    if out % 32 or width % 32:
        return None
    groups = weight.float().view(out, -1, width if group_size < 0 else group_size)
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    return scales, (-groups.amin(2) / scales).round().clamp(1, 2**bits - 1)


_FP8, _INT8, _INT4 = {"type": "float"}, {"type": "int"}, {"type": "int", "num_bits": 4}
_TENSOR, _CHANNEL = {"strategy": "tensor"}, {"strategy": "channel"}
_GROUP, _BLOCK = {"group_size": 32}, {"strategy": "block", "block_structure": [64, 64]}
_TOKEN = {"strategy": "token", "dynamic": True}

FORMATS = {
    "awq": Awq(32),
    "fp8-block": Fp8([64, 64]),
    "gptq": Gptq(4, 32),
    "ct-w8a8": CompressedTensors("int-quantized", _INT8 | _CHANNEL, _INT8 | _TOKEN),
    "ct-w4a16": CompressedTensors("pack-quantized", _INT4 | _GROUP),
    "ct-fp8-channel": CompressedTensors("float-quantized", _FP8 | _CHANNEL, _FP8 | _TOKEN),
    "ct-w4a16-asym": CompressedTensors("pack-quantized", _INT4 | _GROUP | {"symmetric": False}),
    "fp8-tensor": Fp8(None),
    "gptq-8-bit": Gptq(8, -1),
    "ct-fp8-block": CompressedTensors("float-quantized", _FP8 | _BLOCK),
    "ct-fp8-tensor": CompressedTensors("float-quantized", _FP8 | _TENSOR, _FP8 | _TENSOR),
    "ct-w8a16": CompressedTensors("pack-quantized", _INT8 | _CHANNEL),
}


@functools.cache
def _tool_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_the_tool)


def _import_the_tool():
    """auto-round collects garbage again and again, and would walk all that it imported."""
    gc.disable()
    from auto_round import AutoRound  # noqa: F401

    gc.freeze()
    gc.enable()


def _run(tool, function, *arguments):
    """auto-round patches transformers, so it is kept out of the process that runs the tests."""
    if isinstance(tool, CompressedTensors | Fp8):
        return function(*arguments)
    return _tool_process().submit(function, *arguments).result()


def export_with_auto_round(source, folder, export, settings):
    """The tool's whole pipeline, which also writes the config."""
    _run(None, _export, source, folder, export, settings)
    (config,) = folder.rglob("config.json")
    return config.parent


def _export(source, folder, export, settings):
    from auto_round import AutoRound

    os.chdir(folder)  # for its temporary files
    quick = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    AutoRound(str(source), device_map="cpu", **quick, **settings).quantize_and_save(".", export)


def read_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def write_copy(source, folder, tensors, quantization=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def quantize_checkpoint(source, folder, format_name, not_quantized=_NOT_QUANTIZED):
    """The tower is quantised too. A layer stays as it is if the tool cannot pack its shape."""
    tool = FORMATS[format_name]
    return _run(tool, _quantize, source, folder, tool, not_quantized)


def _quantize(source, folder, tool, not_quantized):
    tensors, ignored = {}, []
    for name, weight in _with_separate_experts(read_tensors(source)):
        layer, is_linear = name.removesuffix(".weight"), weight.ndim == 2
        if is_linear and not not_quantized.search(layer) and (packed := tool.pack(weight)):
            tensors |= {f"{layer}.{kind}": tensor for kind, tensor in packed.items()}
        else:
            tensors[name] = weight
            ignored += [layer] * is_linear
    return write_copy(source, folder, tensors, tool.config(ignored))


def _with_separate_experts(tensors):
    for name, tensor in tensors.items():
        path, kind = name.rsplit(".", 1)
        if not path.endswith(".experts"):
            yield name, tensor
            continue
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, weight in enumerate(tensor):
            for kind, part in zip(kinds, weight.chunk(len(kinds)), strict=True):
                yield f"{path}.{expert}.{kind}.weight", part


def dequantized_layers(folder, tool):
    return load(_run(tool, _dequantize, folder, tool))


def _dequantize(folder, tool):
    layers = {}
    for name, tensor in read_tensors(folder).items():
        layer, kind = name.rsplit(".", 1)
        if kind != "bias":
            layers.setdefault(layer, {})[kind] = tensor
    is_quantized = {"scales", "weight_scale", "weight_scale_inv"}.intersection
    return save(
        {n: tool.unpack(kinds).contiguous() for n, kinds in layers.items() if is_quantized(kinds)}
    )


@torch.no_grad()
def twin_reference(source, folder, tool):
    """transformers on `source`, with the values of the quantised layers in `folder`."""
    from support.reference import Reference

    reference = Reference(source)
    for layer, weight in dequantized_layers(folder, tool).items():
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj", layer):
            path, index, kind = expert.groups()
            fused = "down_proj" if kind == "down" else "gate_up_proj"
            target = reference.model.get_parameter(f"{path}.{fused}")[int(index)]
            target = target if kind == "down" else target.chunk(2)[kind == "up"]
        else:
            target = reference.model.get_parameter(f"{layer}.weight")
        target.copy_(weight)
    return reference
