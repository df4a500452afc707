// Matmul in 16-bit and 8-bit integers, which can be two and four times as fast as in floats.
//
// The depth is cut into blocks of 64. Each block of an input row has a scale of its own, and each
// column of weights has one. A block's sum is exact, and the blocks are added in order, in floats.
#pragma once

#include "panel.h"

namespace {

constexpr int kBlockDepth = 64;

// VNNI multiplies and adds in one instruction. Without AVX-512 it has another encoding.
#if defined(__AVX512VNNI__)
#define VNNI(instruction) instruction " %2, %1, %0"
#elif defined(__AVXVNNI__)
#define VNNI(instruction) "%{vex%} " instruction " %2, %1, %0"
#endif

// Each lane of x and of `line` holds two int16; their two products are added to the lane's sum.
// In assembly, because GCC copies the sums from register to register around the intrinsics.
INLINE Ints add_pair_products(Ints x, Ints line, Ints sum) {
#if defined(VNNI)
  asm(VNNI("vpdpwssd") : "+v"(sum) : "v"(line), "v"(x));
#elif defined(__AVX2__)
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(line), "v"(x));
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

#ifdef VNNI
// The instruction takes one side unsigned, so weights are stored with kZeroPoint added.
struct Int8 {
  uint32_t word;
  using Sum = Ints;
  using Input = int8_t;
  static constexpr int kPerLine = 4, kZeroPoint = 128;

  static INLINE void read(const Int8* line, Ints* out) {
    UNROLLED for (int i = 0; i < kLineVectors; ++i) out[i] = load<Ints>(line + i * kLanes);
  }
  static INLINE Ints multiply_add(Ints x, Ints line, Ints sum) {
    asm(VNNI("vpdpbusd") : "+v"(sum) : "v"(line), "v"(x));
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
#if defined(__AVX512F__)
      out[i] = bit_cast<Ints>(_mm512_cvtepi8_epi16(load<__m256i>(line)));
#elif defined(__AVX2__)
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

// What a block's sums start from. GCC would make one and copy it, on the ports that multiply.
template <typename Storage>
INLINE Ints first_sum(const float* block) {
  const float* start = block + Block<Storage>::kStart;
#ifdef __AVX512F__
  Ints sum;
  if (Storage::kZeroPoint) asm volatile("vpbroadcastd %1, %0" : "=v"(sum) : "m"(*start));
  else asm volatile("vpxord %x0, %x0, %x0" : "=v"(sum));
  return sum;
#else
  return Ints{} + (Storage::kZeroPoint ? load<int32_t>(start) : 0);
#endif
}

// One pass down part of the depth. Between passes, the totals so far are kept in the output.
struct Pass {
  int64_t blocks, lines;  // the last block may have fewer lines than the others
  bool is_first;
  const float *scales, *bias;  // `scales` is null, except in the last pass
};

template <int kRows, int kVectors, typename Storage>
NOINLINE void multiply_integer_tile(Rows<const float> input, const Panel<Storage>* panels,
                                    const Pass& pass, int column, Rows<float> out,
                                    Prefetch prefetch) {
  using Layout = Block<Storage>;
  Rows<const float> totals = pass.is_first ? kFromZero : out;
  for (int64_t block = 0; block < pass.blocks; ++block, totals = out) {
    Rows<const float> x = {input[block], Layout::kWords};
    Ints sums[kRows][kVectors];
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = first_sum<Storage>(x[r]);
    int64_t first = block * Layout::kLines;
    accumulate(sums, x, panels, first, std::min<int64_t>(Layout::kLines, pass.lines - first),
               prefetch);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      Vec scale = splat(x[r][Layout::kScale]);
      UNROLLED for (int v = 0; v < kVectors; ++v)
        store(out[r] + v * kLanes, fma(__builtin_convertvector(sums[r][v], Vec), scale,
                                       load(totals[r] + v * kLanes)));
    }
  }
  if (!pass.scales) return;
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    Vec scales = load(pass.scales + column + v * kLanes);
    Vec bias = load(pass.bias + column + v * kLanes);
    UNROLLED for (int r = 0; r < kRows; ++r)
      store(out[r] + v * kLanes, fma(load(out[r] + v * kLanes), scales, bias));
  }
}

// out = bias + scales * (quantised rows @ up to kMaxTilePanels panels side by side).
//
// A pass takes so few weights that they stay in the first-level cache while all the rows go by.
// Meanwhile it prefetches those of the next pass.
template <typename Storage>
void multiply_integer_panels(int rows, Rows<const float> x, const Panel<Storage>* panels, int count,
                             int64_t depth, const float* scales, const float* bias,
                             Rows<float> out) {
  constexpr int64_t kLines = Block<Storage>::kLines, kBlockSize = kLines * kPanelWidth;
  // The padding of the last block is zeros, unless int8's transform has mixed the values into it.
  int64_t blocks = ceil_div(depth, kBlockDepth);
  int64_t lines = std::is_same_v<Storage, Int16> ? ceil_div(depth, 2) : blocks * kLines;
  // In bytes of each panel. Few rows wait for memory, and many would pay for each extra pass.
  int64_t most = (rows <= 4 * kMaxTileRows ? 2048 : 4096) / (kBlockSize * sizeof(Storage));
  for (int64_t first = 0, end; first < blocks; first = end) {
    end = std::min(blocks, first + most);
    Pass pass = {end - first, std::min(lines, end * kLines) - first * kLines, first == 0,
                 end == blocks ? scales : nullptr, bias};
    Panel<Storage> parts[kMaxTilePanels];
    for (int p = 0; p < count; ++p)
      parts[p] = {panels[p].lines + first * kBlockSize,
                  end < blocks ? panels[p].lines + end * kBlockSize : panels[p].upcoming};
    auto tile = [&](auto height, auto width, int row, int p, Prefetch ahead) {
      multiply_integer_tile<height, width * kLineVectors>(
          x.from(first, row * Block<Storage>::kWords), parts + p, pass, p * kPanelWidth,
          out.from(row, p * kPanelWidth), ahead);
    };
    for_each_tile<Storage>(rows, count, pass.lines, tile);
  }
}

}  // namespace
