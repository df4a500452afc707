"""The layout of a QuantizedWeight, and how the matmuls unpack it in registers.

Outputs come in panels of 8. A panel's codes are a run of 128-byte blocks along K, and its scales
and zero points are [groups, 8]. In a block each output has four 32-bit words. Word t holds the
pairs of inputs (8j + 2t, 8j + 2t + 1), one in each half, which are the pairs that one thread gives
to a tensor core. So a shift and a mask unpack two weights at once, and no thread needs another's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Matrix
from mmserve.kernels.quantized import GROUP_MULTIPLE, MIDDLE_CODES, QuantizedWeight, Scheme
from mmserve.kernels.triton.tiles import Tile, cdiv

PANEL = tl.constexpr(8)
WORDS = tl.constexpr(4)  # of one output in one block
K_MULTIPLE = tl.constexpr(GROUP_MULTIPLE)  # K is padded to this, and no step is shorter
_MIDDLE_INT4, _MIDDLE_INT8 = tl.constexpr(MIDDLE_CODES["int4"]), tl.constexpr(MIDDLE_CODES["int8"])


def pack_quantized(weight: QuantizedWeight, bias: Tensor | None, device: torch.device) -> Matrix:
    """Leading dimensions, such as the experts, are joined to the outputs."""
    scheme, in_features = weight.scheme, weight.shape[-1]
    codes = _panels(weight.codes, cdiv(in_features, GROUP_MULTIPLE) * GROUP_MULTIPLE, device)
    # [panel, output, block, byte of a half, code of a byte, word, half]
    codes = codes.unflatten(2, (-1, 2, 2 if scheme.code_type == "int4" else 1, WORDS.value, 2))
    packed = codes[:, :, :, :, 0]
    if scheme.code_type == "int4":
        packed = packed | codes[:, :, :, :, 1] << 4
    data = packed.permute(0, 2, 1, 4, 5, 3).contiguous().flatten(1).view(torch.int32)

    def by_group(values: Tensor) -> Tensor:
        return _panels(values, scheme.num_groups(in_features), device).mT.contiguous()

    scales = by_group(weight.scales.to(scheme.scale_dtype))
    zero_points = None if weight.zero_points is None else by_group(weight.zero_points)
    return Matrix(data, bias, weight.shape[:-1].numel(), in_features, scales, zero_points, scheme)


def _panels(values: Tensor, width: int, device: torch.device) -> Tensor:
    """A copy as [panels, PANEL, width], padded with zeros."""
    outputs = values.shape[:-1].numel()
    padded = values.new_zeros((cdiv(outputs, PANEL.value) * PANEL.value, width), device=device)
    padded[:outputs, : values.shape[-1]].view(values.shape).copy_(values)
    return padded.view(-1, PANEL.value, width)


def launch_options(tile: Tile, scheme: Scheme | None) -> dict[str, str | int | None]:
    """The tile's options, and the constants that tell a matmul kernel how its weights are held."""
    if scheme is None:
        return {**tile.options, "CODE_TYPE": None, "GROUP": 0}
    # With only one thread for each output, Triton would unpack through shared memory.
    options = tile.options | {"num_warps": max(tile.warps, tile.columns // 16)}
    return {**options, "CODE_TYPE": scheme.code_type, "GROUP": scheme.group_size}


@triton.constexpr_function
def _code_bits(code_type: str) -> int:
    return 4 if code_type == "int4" else 8


@triton.constexpr_function
def _span(group_size: int, step: int) -> int:
    """How many inputs of a step are sure to be in one group. The step is a power of two."""
    return min(group_size & -group_size, step) or step


@triton.jit
def _as_loaded(values, pointer):
    """The same values, none of them negative, as the result of a load that reads nothing.

    Triton unpacks straight into the tensor cores' registers only if all the unpacking's inputs are
    loads or constants. Given an `arange`, it would pass each weight through shared memory.
    """
    return tl.load(pointer + values, values < 0, other=values).to(tl.uint32)


@triton.jit
def locate_weights(
    weight, scales, zero_points, columns, k, CODE_TYPE: tl.constexpr, GROUP: tl.constexpr
):
    """Where a tile's [COLUMNS, 1] outputs begin. This is what `load_weights` takes."""
    if CODE_TYPE is None:
        located = weight + columns.to(tl.int64) * k
    else:
        panels, lanes = (columns // PANEL).to(tl.int64), (columns % PANEL).to(tl.int32)
        words = (k + K_MULTIPLE - 1) // K_MULTIPLE * (K_MULTIPLE * _code_bits(CODE_TYPE) // 32)
        num_groups = (k + GROUP - 1) // GROUP if GROUP else 1
        codes = weight + panels * PANEL * words + lanes * WORDS
        PAIRS: tl.constexpr = 16 // _code_bits(CODE_TYPE)
        shifts = _as_loaded(_code_bits(CODE_TYPE) * tl.arange(0, PAIRS), weight)
        place = panels * num_groups, lanes, _as_loaded(lanes, weight), num_groups - 1
        located = codes, shifts.reshape(1, 1, PAIRS, 1), scales, zero_points, place
    return located


@triton.jit
def _load_by_group(values, place, depth, STEP: tl.constexpr, GROUP: tl.constexpr):
    """The bits of a step's scales or zero points, as uint32 [COLUMNS, spans, 1].

    They are loaded as whole words, since Triton fetches nothing narrower ahead of its use.
    """
    BITS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth
    PER_WORD: tl.constexpr = 32 // BITS
    SPAN: tl.constexpr = _span(GROUP, STEP)
    first_group, lanes, loaded_lanes, last_group = place
    words = values.to(tl.pointer_type(tl.uint32))
    words += first_group * (PANEL // PER_WORD) + lanes // PER_WORD
    if GROUP:
        groups = (depth + SPAN * tl.arange(0, STEP // SPAN)[None, :]) // GROUP
        words += tl.minimum(groups, last_group) * (PANEL // PER_WORD)
    loaded = tl.load(words)
    if PER_WORD > 1:
        loaded = loaded >> (loaded_lanes % PER_WORD * BITS) & (2**BITS - 1)
    return loaded.reshape(loaded.shape[0], loaded.shape[1], 1)


@triton.jit
def _as_float(bits, TYPE: tl.constexpr):
    """The low 16 bits."""
    return bits.to(tl.uint16).to(TYPE, bitcast=True)


@triton.jit
def _multiply(a, b, addend=None):
    """a * b + addend. Left to Triton, bfloat16 would not always take two at a time."""
    if a.dtype == tl.bfloat16:
        c = tl.full((), 0.0, tl.bfloat16) if addend is None else addend
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2
        )
    else:
        result = a * b if addend is None else a * b + addend
    return result


@triton.jit
def _split_pairs(pairs, TYPE: tl.constexpr, SPANS: tl.constexpr):
    """Words that each hold two floats, to [COLUMNS, SPANS, inputs]."""
    halves = tl.join(_as_float(pairs, TYPE), _as_float(pairs >> 16, TYPE))
    return halves.reshape(pairs.shape[0], SPANS, 2 * pairs.numel // pairs.shape[0] // SPANS)


@triton.jit
def _decode_fp8(pairs, TYPE: tl.constexpr, SPANS: tl.constexpr):
    """The exponent and mantissa move to their places, and a power of two corrects the bias.

    A subnormal code becomes a subnormal float, which the multiplication handles exactly.
    """
    SHIFT: tl.constexpr = 4 if TYPE.is_bf16() else 7
    FACTOR: tl.constexpr = 2.0**120 if TYPE.is_bf16() else 2.0**8
    pairs = (pairs << 8 & 0x80008000) | (pairs << SHIFT & (0x007F007F << SHIFT))
    return _multiply(_split_pairs(pairs, TYPE, SPANS), tl.full((), FACTOR, TYPE))


@triton.jit
def _decode_integers(pairs, zeros, TYPE: tl.constexpr, SPANS: tl.constexpr, BITS: tl.constexpr):
    """A code goes into the mantissa of the power of two whose last bit is worth 1."""
    POWER: tl.constexpr = 0x4300 if TYPE.is_bf16() else 0x6400
    pairs = pairs & ((2**BITS - 1) * 0x10001) | (POWER * 0x10001)
    if zeros is None:
        MIDDLE: tl.constexpr = _MIDDLE_INT4 if BITS == 4 else _MIDDLE_INT8
        offsets = tl.full((), -(2**TYPE.fp_mantissa_width + MIDDLE), TYPE)
    else:
        offsets = _as_float(zeros | (0x8000 | POWER), TYPE)
    return _multiply(_split_pairs(pairs, TYPE, SPANS), tl.full((), 1.0, TYPE), offsets)


@triton.jit
def _scale(values, bits, SCALE_TYPE: tl.constexpr, DTYPE: tl.constexpr):
    """values * scale, in DTYPE. The scale is not rounded to DTYPE, whose range may not hold it."""
    if SCALE_TYPE.is_fp16():
        scales = _as_float(bits, tl.float16).to(tl.float32)
    else:
        scales = (bits << (32 - SCALE_TYPE.primitive_bitwidth)).to(tl.float32, bitcast=True)
    if values.dtype == DTYPE and SCALE_TYPE == DTYPE:
        weights = _multiply(values, _as_float(bits, DTYPE))
    elif values.dtype == tl.bfloat16:
        # As the sum of two bfloat16s, the scale can still be applied to two weights at a time.
        high = scales.to(tl.bfloat16)
        low = (scales - high.to(tl.float32)).to(tl.bfloat16)
        weights = _multiply(values, high, _multiply(values, low))
    else:
        weights = (values.to(tl.float32) * scales).to(DTYPE)
    return weights


@triton.jit
def load_weights(
    located, depth, end, STEP: tl.constexpr, DTYPE: tl.constexpr, CODE_TYPE: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """[COLUMNS, STEP] weights from input `depth` on. Those from `end` on are only finite.

    With one group (GROUP is 0), the caller applies the scale to the sum.
    """
    if CODE_TYPE is None:
        depths = depth + tl.arange(0, STEP)[None, :]
        weights = tl.load(located + depths, depths < end, other=0)
    else:
        BITS: tl.constexpr = _code_bits(CODE_TYPE)
        BLOCK: tl.constexpr = WORDS * 32 // BITS
        SPANS: tl.constexpr = STEP // _span(GROUP, STEP)
        # The type in which a code's value is exact. An int8 does not fit bfloat16's mantissa.
        IN_BFLOAT16: tl.constexpr = DTYPE.is_bf16() and CODE_TYPE != "int8"
        TYPE: tl.constexpr = tl.bfloat16 if IN_BFLOAT16 else tl.float16
        codes, shifts, scales, zero_points, place = located

        lanes = tl.arange(0, STEP // BLOCK * WORDS)[None, :]
        blocks = depth // BLOCK + lanes // WORDS
        words = tl.load(codes + blocks * (PANEL * WORDS) + lanes % WORDS, blocks * BLOCK < end, 0)
        pairs = words.to(tl.uint32).reshape(words.shape[0], STEP // BLOCK, 1, WORDS) >> shifts
        if CODE_TYPE == "fp8":
            values = _decode_fp8(pairs, TYPE, SPANS)
        else:
            zeros = None
            if zero_points is not None:
                zeros = _load_by_group(zero_points, place, depth, STEP, GROUP)
            values = _decode_integers(pairs, zeros, TYPE, SPANS, BITS)
        if GROUP:
            bits = _load_by_group(scales, place, depth, STEP, GROUP)
            values = _scale(values, bits, scales.dtype.element_ty, DTYPE)
        weights = values.to(DTYPE).reshape(words.shape[0], STEP)
    return weights
