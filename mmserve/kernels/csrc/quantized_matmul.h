// Matmul with quantised weights, which stay packed in memory.
//
// In floats, each weight is dequantised in a register, so an output has the bits that the float32
// matmul gives on dequantised weights.
//
// In integers, the codes multiply the int16 rows of integers.h. The depth is cut into runs that lie
// within one block of the row and one group of the weights. A run's sum is exact, zero point
// included, and the runs are scaled and added in order, in floats.
#pragma once

#include "codes.h"
#include "quantize.h"
#include "threads.h"

namespace {

// Numbered as in cpu_weights.py.
enum CodeType : int64_t { kNoCodes, kInt4Codes, kInt8Codes, kFp8Codes };

// All tiles have one width, which keeps the build short. Unpacking needs registers too.
constexpr int kCodeTileVectors = std::max(2, kLineVectors);
constexpr int kCodeTilePanels = kCodeTileVectors / kLineVectors;
constexpr int kCodeTileRows = kLanes == 4 ? 4 : kMaxTileRows;

// A Block<Int16>, followed by the negated sum of each of its one or two runs.
struct SummedBlock {
  static constexpr int kScale = Block<Int16>::kScale, kRunSums = kScale + 1, kWords = kRunSums + 2;
};

struct QuantizedMatrix {
  CodeType code_type;
  bool in_int16;
  void* codes;  // [panels][lines][16]
  StorageType scale_type;
  const void* scales;          // [panels][groups] lines of `scale_type`
  const uint8_t* zero_points;  // [panels][groups][16], or null
  const float* bias;           // as wide as the panels, or null
  int64_t panels, depth, group_size;
  int64_t groups = ceil_div(depth, group_size);
  int64_t run_depth = group_size % kBlockDepth ? kBlockDepth / 2 : kBlockDepth;
  int64_t padded_depth = round_up(depth, run_depth);

  template <typename Body>
  INLINE void with_codes(Body body) const {
    if (code_type == kInt4Codes) body(Int4Codes{});
    else if (code_type == kInt8Codes) body(Int8Codes{});
    else body(Fp8Codes{});
  }

  template <typename Codes>
  INLINE Codes* lines(int64_t panel) const {
    return static_cast<Codes*>(codes) + panel * (padded_depth / Codes::kPerLine) * kPanelWidth;
  }

  // The index of a group's first scale, and of its first zero point.
  INLINE int64_t group_start(int64_t panel, int64_t group) const {
    return (panel * groups + group) * kPanelWidth;
  }

  INLINE void read_scales(int64_t start, Vec* out) const {
    if (scale_type == kFloat16) Float16::read(static_cast<const Float16*>(scales) + start, out);
    else if (scale_type == kFloat32) Float32::read(static_cast<const Float32*>(scales) + start, out);
    else BFloat16::read(static_cast<const BFloat16*>(scales) + start, out);
  }

  // These three are as in matmul.h's Matrix.
  Rows<const float> prepare(Rows<const float> x, int64_t rows) const;
  void multiply(Rows<const float> x, int rows, int64_t first, int64_t end, Rows<float> out,
                int64_t upcoming) const;
  void multiply(Rows<const float> x, int rows, int64_t first, int64_t end, Rows<float> out) const {
    multiply(x, rows, first, end, out, end);
  }
};

// One tile's share of a QuantizedMatrix. If it lacks a second panel, it has the first one twice.
template <typename Codes>
struct CodeTile {
  const QuantizedMatrix& matrix;
  int64_t panels[kCodeTilePanels];

  INLINE int64_t panel(int vector) const { return panels[vector / kLineVectors]; }
  static constexpr int lane(int vector) { return vector % kLineVectors * kLanes; }

  INLINE const Codes* words(int vector) const {
    return matrix.lines<Codes>(panel(vector)) + lane(vector);
  }
  INLINE Vec bias(int vector) const {
    return matrix.bias ? load(matrix.bias + panel(vector) * kPanelWidth + lane(vector)) : Vec{};
  }
  INLINE Ints zero_points(int64_t group, int vector) const {
    int64_t first = matrix.group_start(panel(vector), group) + lane(vector);
    return Codes::read_zero_points(matrix.zero_points, first);
  }
  INLINE void read_scales(int64_t group, Vec* out) const {
    UNROLLED for (int p = 0; p < kCodeTilePanels; ++p)
      matrix.read_scales(matrix.group_start(panels[p], group), out + p * kLineVectors);
  }
  template <int kRows>
  INLINE void write(const Vec (&totals)[kRows][kCodeTileVectors], Rows<float> out) const {
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kCodeTileVectors; ++v)
        store(out[r] + (panel(v) - panels[0]) * kPanelWidth + lane(v), totals[r][v]);
  }
};

constexpr int kCodePrefetchBytes = 2048;

template <int kRows, typename Codes>
NOINLINE void multiply_codes_in_floats(Rows<const float> x, CodeTile<Codes> tile, Rows<float> out) {
  constexpr int kVectors = kCodeTileVectors;
  Vec sums[kRows][kVectors];
  const Codes* words[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    words[v] = tile.words(v);
    UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] = tile.bias(v);
  }
  for (uint64_t group = 0, k = 0, depth = tile.matrix.depth; k < depth; ++group) {
    Vec scales[kVectors];
    Ints zero_points[kVectors];
    tile.read_scales(group, scales);
    UNROLLED for (int v = 0; v < kVectors; ++v)
      scales[v] *= Codes::kScaleFactor, zero_points[v] = tile.zero_points(group, v);
#pragma GCC unroll 1
    for (uint64_t end = std::min(k + tile.matrix.group_size, depth); k < end; ++k) {
      Vec weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Codes* line = words[v] + k / Codes::kPerLine * kPanelWidth;
        if (tile.lane(v) == 0) __builtin_prefetch(line + kCodePrefetchBytes / sizeof(Codes));
        weights[v] = Codes::read(line, k % Codes::kPerLine, zero_points[v]) * scales[v];
      }
      UNROLLED for (int r = 0; r < kRows; ++r)
        UNROLLED for (int v = 0; v < kVectors; ++v)
          sums[r][v] = fma(splat(x[r][k]), weights[v], sums[r][v]);
    }
  }
  tile.write(sums, out);
}

template <int kRows, typename Codes>
NOINLINE void multiply_codes_in_integers(Rows<const float> input, CodeTile<Codes> tile,
                                         Rows<float> out) {
  constexpr int kVectors = kCodeTileVectors, kPairs = Codes::kPerLine / 2;
  const QuantizedMatrix& matrix = tile.matrix;
  Vec totals[kRows][kVectors];
  const Codes* words[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    words[v] = tile.words(v);
    UNROLLED for (int r = 0; r < kRows; ++r) totals[r][v] = tile.bias(v);
  }
  int64_t group = 0, group_end = matrix.group_size;
  for (int64_t k = 0; k < matrix.padded_depth; k += matrix.run_depth) {
    if (k == group_end) ++group, group_end += matrix.group_size;
    Rows<const float> block = {input[k / kBlockDepth], SummedBlock::kWords};
    int run = k % kBlockDepth != 0;
    // If both cannot fit in registers, spill the totals. GCC would spill the hotter sums instead.
    if (2 * kRows * kVectors > kRegisters / 2) asm volatile("" : "+m"(totals));
    Ints sums[kRows][kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Ints zero_points = tile.zero_points(group, v);
      UNROLLED for (int r = 0; r < kRows; ++r)
        sums[r][v] = zero_points * load<int32_t>(block[r] + SummedBlock::kRunSums + run);
    }
    Rows<const float> x = block.from(0, run * kBlockDepth / 4);
#pragma GCC unroll 1
    for (const float* end = x.data + matrix.run_depth / 2; x.data < end; x.data += kPairs) {
      UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
        Ints codes[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) codes[v] = Codes::read_pair(words[v], pair);
        UNROLLED for (int r = 0; r < kRows; ++r) {
          Ints value = Ints{} + load<int32_t>(x[r] + pair);
          UNROLLED for (int v = 0; v < kVectors; ++v)
            sums[r][v] = add_pair_products(value, codes[v], sums[r][v]);
        }
        if (kRows > 4) asm volatile("" ::: "memory");
      }
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        if (tile.lane(v) == 0) __builtin_prefetch(words[v] + kCodePrefetchBytes / sizeof(Codes));
        words[v] += kPanelWidth;
      }
    }
    Vec scales[kVectors];
    tile.read_scales(group, scales);
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        totals[r][v] = fma(__builtin_convertvector(sums[r][v], Vec) * scales[v],
                           splat(block[r][SummedBlock::kScale]), totals[r][v]);
  }
  tile.write(totals, out);
}

// The sum of `count` int16, a multiple of 32.
INLINE int32_t sum_int16(const float* pairs, int64_t count) {
  Ints sums = {};
  for (int64_t i = 0; i < count / 2; i += kLanes)
    sums = add_pair_products(load<Ints>(pairs + i), Ints{} + 0x10001, sums);
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2)
    sums += bit_cast<Ints>(swap_lanes(bit_cast<Vec>(sums), distance));
  return sums[0];
}

Rows<const float> QuantizedMatrix::prepare(Rows<const float> x, int64_t rows) const {
  if (!in_int16) return x;
  thread_local Scratch scratch;
  int64_t blocks = ceil_div(depth, kBlockDepth), stride = rows * SummedBlock::kWords;
  Rows<float> quantized = {scratch.floats(blocks * stride), stride};
  for (int64_t row = 0; row < rows; ++row) {
    Rows<float> target = quantized.from(0, row * SummedBlock::kWords);
    quantize_row<Int16>(x[row], depth, target);
    for (int64_t block = 0; block < blocks; ++block)
      for (int64_t run = 0; run * run_depth < kBlockDepth; ++run)
        target[block][SummedBlock::kRunSums + run] =
            bit_cast<float>(-sum_int16(target[block] + run * run_depth / 2, run_depth));
  }
  return quantized;
}

void QuantizedMatrix::multiply(Rows<const float> x, int rows, int64_t first, int64_t end,
                               Rows<float> out, int64_t) const {
  with_codes([&](auto type) {
    using Codes = decltype(type);
    for (int64_t panel = first; panel < end; panel += kCodeTilePanels) {
      CodeTile<Codes> tile = {*this, {}};
      for (int i = 0; i < kCodeTilePanels; ++i) tile.panels[i] = std::min(panel + i, end - 1);
      // The tiles are of nearly equal height, as in panel.h.
      for (int row = 0, tiles = ceil_div(rows, kCodeTileRows); tiles > 0; --tiles) {
        int tile_rows = (rows - row + tiles - 1) / tiles;
        Rows<float> target = out.from(row, (panel - first) * kPanelWidth);
        with_constant<kCodeTileRows>(tile_rows, [&](auto height) {
          if constexpr (!std::is_same_v<Codes, Fp8Codes>)
            if (in_int16)
              return multiply_codes_in_integers<height>(x.from(0, row * SummedBlock::kWords), tile,
                                                        target);
          multiply_codes_in_floats<height>(x.from(row), tile, target);
        });
        row += tile_rows;
      }
    }
  });
}

// `codes` is [columns][depth] with any strides, one in each byte. The padding gets code 0.
void pack_codes(const uint8_t* codes, int64_t columns, int64_t column_stride, int64_t depth_stride,
                const QuantizedMatrix& matrix) {
  for_each_row(matrix.panels, matrix.padded_depth * kPanelWidth, [&](int64_t panel) {
    int64_t count = std::min<int64_t>(columns - panel * kPanelWidth, kPanelWidth);
    matrix.with_codes([=](auto type) {
      using Codes = decltype(type);
      Codes* line = matrix.lines<Codes>(panel);
      for (int64_t k = 0; k < matrix.padded_depth; k += Codes::kPerLine, line += kPanelWidth) {
        const uint8_t* source = codes + panel * kPanelWidth * column_stride + k * depth_stride;
        for (int64_t c = 0; c < kPanelWidth; ++c, source += column_stride) {
          uint32_t word = 0;
          int64_t left = c < count ? matrix.depth - k : 0;
          UNROLLED for (int i = 0; i < Codes::kPerLine; ++i)
            if (i < left) word |= uint32_t{source[i * depth_stride]} << Codes::shift(i);
          line[c].word = word;
        }
      }
    });
  });
}

}  // namespace
