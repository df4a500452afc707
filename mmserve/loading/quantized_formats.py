"""Turns the tensors of a quantised layer, in any supported format, into a QuantizedWeight.

This unpacks one layer at a time so that it can be sharded and fused. A back end then packs it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.config import ConfigError, QuantizationConfig
from mmserve.kernels.quantized import FP8_NAN, CodeType, QuantizedWeight, Scheme
from mmserve.loading.quantization_config import check_group_size

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# The activations and the KV cache are not quantised, so their scales have no use.
ACTIVATION_SCALES = (
    *("*.input_scale", "*.input_zero_point", "*activation_scale", "*.output_scale"),
    *("*.[qkv]_scale", "*.[qkv]_zero_point", "*.kv_scale"),
)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns


@dataclass(frozen=True)
class StoredLayer:
    """The tensors of one linear layer. They may be meta tensors, which have only a shape."""

    name: str
    out_features: int
    in_features: int
    config: QuantizationConfig
    find: Callable[[str], Tensor | None]  # by the last part of a tensor's name

    def read(self) -> QuantizedWeight | None:
        """None if the layer is not quantised."""
        if (words := self.find("qweight")) is not None:
            return self._awq(words) if self.config.method == "awq" else self._gptq(words)
        if (words := self.find("weight_packed")) is not None:
            return self._pack_quantized(words)
        if (codes := self.find("weight")) is not None and codes.dtype not in FLOAT_TYPES:
            return self._one_byte_each(codes)
        return None

    def _awq(self, words: Tensor) -> QuantizedWeight:
        def unpack(kind: str, words: Tensor, rows: int) -> Tensor:
            self._check_words(kind, words, 4, rows, self.out_features)
            by_output = words.T.contiguous()
            planes = [(by_output >> 4 * nibble).to(torch.uint8) & 15 for nibble in _AWQ_NIBBLES]
            return torch.stack(planes, dim=1).flatten(0, 1)[: self.out_features]

        scales = self._matrix("scales")
        codes = unpack("qweight", words, self.in_features)
        return self._weight(
            "int4", codes, scales.T, unpack("qzeros", self._need("qzeros"), len(scales))
        )

    def _gptq(self, words: Tensor) -> QuantizedWeight:
        if not self.config.method.startswith("gptq"):
            raise self._error(f"has a qweight, which {self.config.method} does not have")
        bits, scales, zeros = self._bits(len(words)), self._matrix("scales"), self._need("qzeros")
        if self.config.method == "gptq":
            # The first version stores each zero point less one, and a 0 borrows from the next.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        weight = self._weight(
            _integers(bits),
            self._unpack("qweight", words.T, bits, self.out_features, self.in_features),
            scales.T,
            self._unpack("qzeros", zeros, bits, len(scales), self.out_features).T,
        )
        self._check_order("g_idx", weight.scheme)
        return weight

    def _pack_quantized(self, words: Tensor) -> QuantizedWeight:
        bits, scales = self._bits(words.shape[-1]), self._need("weight_scale")
        self.find("weight_shape")  # This only marks it as read. The config gives the shape.
        codes = self._unpack("weight_packed", words, bits, self.out_features, self.in_features)
        if (zeros := self.find("weight_zero_point")) is not None:
            if zeros.dtype == torch.int8:  # Older releases left them unpacked.
                zeros = _unsigned(zeros, bits)
            else:
                shape = scales.shape[-1], self.out_features
                zeros = self._unpack("weight_zero_point", zeros.T, bits, *shape).T
        weight = self._weight(_integers(bits), codes, scales, zeros)
        self._check_order("weight_g_idx", weight.scheme)
        return weight

    def _one_byte_each(self, codes: Tensor) -> QuantizedWeight:
        if codes.dtype not in (torch.float8_e4m3fn, torch.int8):
            raise self._error(f"has weights of {codes.dtype}, which is not supported")
        self._check_shape("weight", codes, self.out_features, self.in_features)
        scales = self.find("weight_scale_inv")  # Despite its name, it multiplies too.
        scales = self._need("weight_scale") if scales is None else scales
        zeros = self.find("weight_zero_point")
        if codes.dtype == torch.int8:
            zeros = None if zeros is None else _unsigned(zeros, 8)
            return self._weight("int8", _unsigned(codes, 8), scales, zeros)
        codes = codes.view(torch.uint8)
        if not codes.is_meta:
            if (codes & FP8_NAN).max() == FP8_NAN:
                raise self._error("has weights that are NaN")
            if zeros is not None and zeros.float().any():
                raise self._error("is fp8 with zero points, which is not supported")
        return self._weight("fp8", codes, scales, None)

    def _weight(
        self, code_type: CodeType, codes: Tensor, scales: Tensor, zeros: Tensor | None
    ) -> QuantizedWeight:
        """Gives each output its own copy of the scales and zero points that a block shares."""
        if scales.dtype not in FLOAT_TYPES:
            raise self._error(f"has scales of {scales.dtype}, which is not supported")
        if zeros is not None and zeros.numel() != scales.numel():
            raise self._error(f"has {zeros.numel()} zero points for {scales.numel()} scales")
        shape = scales.shape if scales.ndim == 2 else (scales.numel(), 1)
        rows = self._block_size(0, self.out_features, shape[0]) or self.out_features
        group_size = self._block_size(1, self.in_features, shape[1])
        check_group_size(self.name, group_size)

        def by_output(values: Tensor) -> Tensor:
            values = values.reshape(shape)
            return values if rows == 1 else values.repeat_interleave(rows, 0)[: self.out_features]

        scheme = Scheme(code_type, group_size, scales.dtype, zeros is not None)
        return QuantizedWeight(
            scheme, codes, by_output(scales), None if zeros is None else by_output(zeros)
        )

    def _block_size(self, axis: int, length: int, count: int) -> int:
        """How many of `length` features share each of `count` scales; 0 for all of them."""
        if count == 1:
            return 0
        # The config's sizes come first, since the last block may be short.
        for size in filter(None, (group.block[axis] for group in self.config.groups)):
            if -(-length // size) == count:
                return size
        if not count or length % count:
            raise self._error(f"has {count} scales for {length} features, which is no even split")
        return length // count

    def _bits(self, num_words: int) -> int:
        """From the words that hold one output's codes."""
        for bits in 4, 8:
            if num_words == -(-self.in_features * bits // 32):
                return bits
        raise self._error(
            f"packs {self.in_features} inputs in {num_words} words, which is neither 4 nor 8 bits"
        )

    def _unpack(self, kind: str, words: Tensor, bits: int, rows: int, columns: int) -> Tensor:
        """[rows, columns] codes, from int32 words that hold their first code in the lowest bits."""
        self._check_words(kind, words, bits, rows, columns)
        codes = words.reshape(-1).view(torch.uint8).view(rows, -1)
        if bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        return codes[:, :columns]

    def _check_words(self, kind: str, words: Tensor, bits: int, rows: int, columns: int) -> None:
        if words.dtype != torch.int32:
            raise self._error(f"has a {kind} of {words.dtype}, not of int32")
        self._check_shape(kind, words, rows, -(-columns * bits // 32))

    def _check_order(self, kind: str, scheme: Scheme) -> None:
        groups = self.find(kind)
        if groups is None or groups.is_meta or not scheme.group_size:
            return
        if not torch.equal(groups.long(), torch.arange(self.in_features) // scheme.group_size):
            raise self._error(
                f"has a {kind} that reorders groups (desc_act), which is not supported"
            )

    def _check_shape(self, kind: str, tensor: Tensor, *shape: int) -> None:
        if tensor.shape != shape:
            size = f"{self.out_features} outputs and {self.in_features} inputs"
            raise self._error(f"has a {kind} that does not fit its {size} in {self.config.method}")

    def _need(self, kind: str) -> Tensor:
        if (tensor := self.find(kind)) is None:
            raise self._error(f"is quantised, but has no {kind}")
        return tensor

    def _matrix(self, kind: str) -> Tensor:
        """[groups, out], as AWQ and GPTQ have it."""
        tensor = self._need(kind)
        self._check_shape(kind, tensor, *tensor.shape[:1], self.out_features)
        return tensor

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"the layer {self.name} {problem}")


def _integers(bits: int) -> CodeType:
    return "int4" if bits == 4 else "int8"


def _unsigned(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.uint8) + (1 << bits - 1)
