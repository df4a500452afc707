// Rounds rows and weights to the integers of integers.h.
//
// For int8, each block of both first goes through a Hadamard transform. That leaves their dot
// product as it was, but for a factor of 64, and spreads an outlier over the whole block.
#pragma once

#include "integers.h"

namespace {

constexpr int kBlockVectors = kBlockDepth / kLanes;
constexpr float kMinScale = 1e-20f;  // so that a block of zeros has a scale that can be inverted

// The Hadamard transform across kCount vectors, in each lane by itself.
template <int kCount>
INLINE void hadamard_across_vectors(Vec* v, int stride) {
  UNROLLED for (int distance = 1; distance < kCount; distance *= 2)
    UNROLLED for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      Vec a = v[i * stride], b = v[(i + distance) * stride];
      v[i * stride] = a + b, v[(i + distance) * stride] = a - b;
    }
}

// The Hadamard transform across one vector's lanes.
INLINE Vec hadamard_across_lanes(Vec v) {
  UNROLLED for (uint32_t distance = 1; distance < kLanes; distance *= 2) {
    Vec signs = select((kLaneIds & distance) == 0, splat(1), splat(-1));
    v = fma(v, signs, swap_lanes(v, distance));
  }
  return v;
}

// Rounds a * b to the nearest integer, which is left in the low bits of each lane.
INLINE Bits round_product(Vec a, Vec b) { return bit_cast<Bits>(fma(a, b, splat(kRounder))); }

template <typename Narrow>
INLINE void store_low_bits(void* target, Bits v) {
#ifdef __AVX512F__
  if (sizeof(Narrow) == 1)  // GCC would narrow them one by one
    return _mm512_mask_cvtepi32_storeu_epi8(target, -1, bit_cast<__m512i>(v));
#endif
  typedef Narrow Narrowed __attribute__((vector_size(sizeof(Narrow) * kLanes)));
  Narrowed narrowed = __builtin_convertvector(v, Narrowed);
  std::memcpy(target, &narrowed, sizeof narrowed);
}

// As above, for two vectors in a row.
template <typename Narrow>
INLINE void store_low_bits(Narrow* target, Bits a, Bits b) {
#ifdef __AVX512F__
  if (sizeof(Narrow) == 2) {  // one shuffle narrows both
    __m512i even = bit_cast<__m512i>(kLaneIds * 0x40004 + 0x20000);
    return _mm512_storeu_si512(
        target, _mm512_permutex2var_epi16(bit_cast<__m512i>(a), even, bit_cast<__m512i>(b)));
  }
#endif
  store_low_bits<Narrow>(target, a), store_low_bits<Narrow>(target + kLanes, b);
}

// A block's largest magnitude for int8, or the sum of its squares. For int8, `mixed` also gets the
// block's Hadamard transform.
template <typename Storage>
INLINE float measure_block(const float* x, float* mixed) {
  Vec v[kBlockVectors];
  UNROLLED for (int i = 0; i < kBlockVectors; ++i) v[i] = load(x + i * kLanes);
  UNROLLED for (int i = 0; i < kBlockDepth; i += 16) __builtin_prefetch(x + 8 * kBlockDepth + i);
  if constexpr (std::is_same_v<Storage, Int8>) {
    UNROLLED for (Vec& lanes : v) lanes = hadamard_across_lanes(lanes);
    hadamard_across_vectors<kBlockVectors>(v, 1);
    Vec peak = {};
    UNROLLED for (int i = 0; i < kBlockVectors; ++i)
      peak = max(peak, abs(v[i])), store(mixed + i * kLanes, v[i]);
    return max_lane(peak);
  }
  RowSum squares;
  UNROLLED for (Vec lanes : v) squares.add_square(lanes);
  return squares.total();
}

template <typename Storage>
INLINE void round_block(const float* x, float inverse_scale, float* block) {
  using Input = typename Storage::Input;
  RowSum sum;
  UNROLLED for (int i = 0; i < kBlockDepth; i += 2 * kLanes) {
    Bits a = round_product(load(x + i), splat(inverse_scale));
    Bits b = round_product(load(x + i + kLanes), splat(inverse_scale));
    store_low_bits<Input>(reinterpret_cast<Input*>(block) + i, a, b);
    sum.add(bit_cast<Vec>(a) - kRounder), sum.add(bit_cast<Vec>(b) - kRounder);
  }
  if (Storage::kZeroPoint) {
    int32_t start = bit_cast<int32_t>(sum.total() + kRounder) - bit_cast<int32_t>(kRounder);
    block[Block<Storage>::kStart] = bit_cast<float>(uint32_t(start) * -Storage::kZeroPoint);
  }
}

// Up to kLanes blocks go through each stage together. One block's stages each wait for the last,
// and its square root and division take as long as a whole vector's.
template <typename Storage>
INLINE void quantize_blocks(const float* x, int count, Rows<float> blocks) {
  constexpr bool kIsInt8 = std::is_same_v<Storage, Int8>;
  alignas(64) float sizes[kLanes] = {}, mixed[kLanes * kBlockDepth];
  for (int i = 0; i < count; ++i)
    sizes[i] = measure_block<Storage>(x + i * kBlockDepth, mixed + i * kBlockDepth);
  Vec scales = kIsInt8 ? load(sizes) * (1.0f / 127) : sqrt(load(sizes)) * (1 / Int16::kMaxNorm);
  scales = select(scales < kMinScale, splat(kMinScale), scales);
  Vec inverses = 1 / scales;
  for (int i = 0; i < count; ++i) {
    blocks[i][Block<Storage>::kScale] = scales[i];
    round_block<Storage>((kIsInt8 ? mixed : x) + i * kBlockDepth, inverses[i], blocks[i]);
  }
}

template <typename Storage>
void quantize_row(const float* x, int64_t depth, Rows<float> blocks) {
  while (int count = std::min<int64_t>(depth / kBlockDepth, kLanes)) {
    quantize_blocks<Storage>(x, count, blocks);
    x += count * kBlockDepth, depth -= count * kBlockDepth, blocks = blocks.from(count);
  }
  if (depth == 0) return;
  float padded[kBlockDepth] = {};
  std::copy_n(x, depth, padded);
  quantize_row<Storage>(padded, kBlockDepth, blocks);
}

// Quantises kLanes columns of a float panel into `lines`, and returns their scales. The depth is
// a whole number of blocks. `values` is overwritten.
template <typename Storage>
Vec quantize_columns(Vec* values, int64_t depth, Storage* lines) {
  constexpr bool kIsInt8 = std::is_same_v<Storage, Int8>;
  Vec peak = {};
  for (int64_t first = 0; first < depth; first += kBlockDepth) {
    Vec *block = values + first * kLineVectors, size = {};
    if (kIsInt8) {  // as an 8 by 8 square: along its rows, then down its columns
      for (int i = 0; i < 8; ++i)
        hadamard_across_vectors<8>(block + 8 * i * kLineVectors, kLineVectors);
      for (int i = 0; i < 8; ++i)
        hadamard_across_vectors<8>(block + i * kLineVectors, 8 * kLineVectors);
    }
    for (int k = 0; k < kBlockDepth; ++k) {
      Vec v = block[k * kLineVectors];
      size = kIsInt8 ? max(size, abs(v)) : fma(v, v, size);
    }
    peak = select(peak == peak, max(peak, size), peak);  // keeps a NaN
  }
  Vec scales;
  for (int i = 0; i < kLanes; ++i) {
    float scale = kIsInt8 ? peak[i] / 127 : std::sqrt(peak[i]) / Int16::kMaxNorm;
    scales[i] = std::max(scale, kMinScale);
  }
  // Round the scale up to a power of two, so that nearly every bfloat16 weight is held exactly.
  Vec powers = bit_cast<Vec>((bit_cast<Bits>(scales) + 0x7fffff) & 0x7f800000);
  if (!kIsInt8) scales = select(scales == scales, powers, scales);

  constexpr int kBits = 8 * sizeof(Storage) / Storage::kPerLine;
  Vec inverses = 1 / scales;
  for (int64_t k = 0; k < depth; lines += kPanelWidth) {
    Bits words = {};
    UNROLLED for (int i = 0; i < Storage::kPerLine; ++i, ++k) {
      Bits rounded = round_product(values[k * kLineVectors], inverses) + Storage::kZeroPoint;
      words |= (rounded & ((1 << kBits) - 1)) << i * kBits;
    }
    store_low_bits<decltype(Storage::word)>(lines, words);
  }
  return kIsInt8 ? scales / float{kBlockDepth} : scales;
}

}  // namespace
