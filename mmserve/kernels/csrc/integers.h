// Matmul in 16-bit and 8-bit integers, which can be two and four times as fast as in floats.
//
// The depth is cut into blocks of 64. Each block of an input row has a scale of its own, and each
// column of weights has one. A block's sum is exact, and the blocks are added in order, in floats.
#pragma once

#include "panel.h"

namespace {

constexpr int kBlockDepth = 64;

// Each lane of x and of `line` holds two int16; their two products are added to the lane's sum.
// In assembly, because GCC copies the sums from register to register around the intrinsics.
INLINE Ints add_pair_products(Ints x, Ints line, Ints sum) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(line), "v"(x));
#elif defined(__AVX2__)
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(line), "x"(x));
#elif defined(__x86_64__)
  sum += bit_cast<Ints>(_mm_madd_epi16(bit_cast<__m128i>(x), bit_cast<__m128i>(line)));
#else
  auto low = [](Ints pairs) { return bit_cast<Ints>(bit_cast<Bits>(pairs) << 16) >> 16; };
  sum += low(x) * low(line) + (x >> 16) * (line >> 16);
#endif
  return sum;
}

// A storage type holds one column's weights at kPerLine successive depths.
struct Int16 {
  uint32_t word;
  using Sum = Ints;
  using Input = int16_t;
  static constexpr int kPerLine = 2, kZeroPoint = 0;
  // Each block is scaled to at most this Euclidean norm, which keeps a dot product below 2**30.
  static constexpr float kMaxNorm = 32760;

  static INLINE void read(const Int16* line, Ints* out) {
    UNROLLED for (int i = 0; i < kLineVectors; ++i) out[i] = load<Ints>(line + i * kLanes);
  }
  static INLINE Ints multiply_add(Ints x, Ints line, Ints sum) {
    return add_pair_products(x, line, sum);
  }
};

#ifdef __AVX512VNNI__
// The instruction takes one side unsigned, so weights are stored with kZeroPoint added.
struct Int8 {
  uint32_t word;
  using Sum = Ints;
  using Input = int8_t;
  static constexpr int kPerLine = 4, kZeroPoint = 128;

  static INLINE void read(const Int8* line, Ints* out) { out[0] = load<Ints>(line); }
  static INLINE Ints multiply_add(Ints x, Ints line, Ints sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(line), "v"(x));
    return sum;
  }
};
#elif defined(__ARM_FEATURE_DOTPROD)
struct Int8 {
  uint32_t word;
  using Sum = Ints;
  using Input = int8_t;
  static constexpr int kPerLine = 4, kZeroPoint = 0;

  static INLINE void read(const Int8* line, Ints* out) {
    UNROLLED for (int i = 0; i < kLineVectors; ++i) out[i] = load<Ints>(line + i * kLanes);
  }
  static INLINE Ints multiply_add(Ints x, Ints line, Ints sum) {
    return vdotq_s32(sum, bit_cast<int8x16_t>(line), bit_cast<int8x16_t>(x));
  }
};
#else
// Bytes are widened to 16 bits, since AVX2's byte multiply is no faster and saturates.
struct Int8 {
  uint16_t word;
  using Sum = Ints;
  using Input = int16_t;
  static constexpr int kPerLine = 2, kZeroPoint = 0;

  static INLINE void read(const Int8* line, Ints* out) {
    UNROLLED for (int i = 0; i < kLineVectors; ++i, line += kLanes) {
#ifdef __AVX2__
      out[i] = bit_cast<Ints>(_mm256_cvtepi8_epi16(load<__m128i>(line)));
#else
      typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
      typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
      out[i] = bit_cast<Ints>(__builtin_convertvector(load<Bytes>(line), Shorts));
#endif
    }
  }
  static INLINE Ints multiply_add(Ints x, Ints line, Ints sum) {
    return add_pair_products(x, line, sum);
  }
};
#endif

// The layout of one block of a quantised row: a 32-bit word for each line of weights, the scale,
// and the initial value of the sums, which cancels the weights' zero point.
// Quantised rows are [blocks][rows][kWords], so that a tile finds its rows at constant offsets.
template <typename Storage>
struct Block {
  static constexpr int kLines = kBlockDepth / Storage::kPerLine;
  static constexpr int kScale = kLines, kStart = kLines + 1, kWords = kLines + 2;
};

template <int kRows, int kVectors, typename Storage>
NOINLINE void multiply_integer_tile(Rows<const float> input, const Panel<Storage>* panels,
                                 int64_t blocks, const float* scales, const float* bias,
                                 Rows<float> out, Prefetch prefetch) {
  using Layout = Block<Storage>;
  Vec totals[kRows][kVectors];
  UNROLLED for (int r = 0; r < kRows; ++r)
    UNROLLED for (int v = 0; v < kVectors; ++v) totals[r][v] = Vec{};
  for (int64_t block = 0; block < blocks; ++block) {
    Rows<const float> x = {input[block], Layout::kWords};
    // If both cannot fit in registers, spill the totals. GCC would spill the hotter sums instead.
    if (2 * kRows * kVectors > kRegisters * 3 / 4) asm volatile("" : "+m"(totals));
    Ints sums[kRows][kVectors];
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        sums[r][v] = Ints{} + (Storage::kZeroPoint ? load<int32_t>(x[r] + Layout::kStart) : 0);
    accumulate(sums, x, panels, block * Layout::kLines, Layout::kLines, prefetch);
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        totals[r][v] = fma(__builtin_convertvector(sums[r][v], Vec), splat(x[r][Layout::kScale]),
                           totals[r][v]);
  }
  UNROLLED for (int r = 0; r < kRows; ++r)
    UNROLLED for (int v = 0; v < kVectors; ++v)
      store(out[r] + v * kLanes,
            fma(totals[r][v], load(scales + v * kLanes), load(bias + v * kLanes)));
}

// out = bias + scales * (quantised rows @ up to kMaxTilePanels panels side by side).
template <typename Storage>
void multiply_integer_panels(int rows, Rows<const float> x, const Panel<Storage>* panels, int count,
                             int64_t blocks, const float* scales, const float* bias,
                             Rows<float> out) {
  auto tile = [&](auto height, auto width, int row, int p, Prefetch ahead) {
    int column = p * kPanelWidth;
    multiply_integer_tile<height, width * kLineVectors>(
        x.from(0, row * Block<Storage>::kWords), panels + p, blocks, scales + column, bias + column,
        out.from(row, column), ahead);
  };
  for_each_tile<Storage>(rows, count, blocks * Block<Storage>::kLines, tile);
}

}  // namespace
