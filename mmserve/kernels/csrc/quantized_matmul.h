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

// A run of a quantised row is laid out as a block, whose kStart is the negated sum of its values.
using Run = Block<Int16>;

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

  // These are as in matmul.h's Matrix, but the prefetching ignores `upcoming`.
  Rows<const float> prepare(Rows<const float> x, int64_t rows) const;
  void multiply(Rows<const float> x, int rows, int64_t first, int64_t end, Rows<float> out,
                int64_t upcoming) const;
};

// Panels follow each other in memory, so this runs on into the next one. 1 and 4 KiB were slower.
INLINE void prefetch_codes(const void* line) {
  __builtin_prefetch(static_cast<const char*>(line) + 2048);
}

// Walks down the panels of one tile, a group at a time. If the tile lacks a second panel, it has
// the first one twice.
template <typename Codes>
class CodeTile {
 public:
  const Codes* lines[kCodeTilePanels];

  INLINE CodeTile(const QuantizedMatrix& matrix, int64_t first, int64_t end)
      : scale_type_(matrix.scale_type),
        scale_step_(kPanelWidth * (scale_type_ == kFloat32 ? 4 : 2)),
        zero_point_step_(matrix.zero_points ? Codes::kZeroPointBytes : 0) {
    UNROLLED for (int p = 0; p < kCodeTilePanels; ++p) {
      int64_t panel = std::min(first + p, end - 1), group = panel * matrix.groups;
      lines[p] = matrix.lines<Codes>(panel);
      columns_[p] = (panel - first) * kPanelWidth;
      biases_[p] = matrix.bias ? matrix.bias + panel * kPanelWidth : kZeroLines;
      scales_[p] = static_cast<const char*>(matrix.scales) + group * scale_step_;
      zero_points_[p] = matrix.zero_points ? matrix.zero_points + group * zero_point_step_
                                           : reinterpret_cast<const uint8_t*>(Codes::kMiddles);
    }
  }

  INLINE const Codes* words(int vector) const {
    return lines[vector / kLineVectors] + lane(vector);
  }

  INLINE Ints zero_points(int vector) const {
    return Codes::read_zero_points(zero_points_[vector / kLineVectors], lane(vector));
  }

  INLINE void read_scales(Vec* out) const {
    auto read = [&](auto type) __attribute__((always_inline)) {
      UNROLLED for (int p = 0; p < kCodeTilePanels; ++p)
        type.read(reinterpret_cast<const decltype(type)*>(scales_[p]), out + p * kLineVectors);
    };
    if (scale_type_ == kFloat16) read(Float16{});
    else if (scale_type_ == kBFloat16) read(BFloat16{});
    else read(Float32{});
  }

  INLINE void next_group() {
    UNROLLED for (int p = 0; p < kCodeTilePanels; ++p) {
      __builtin_prefetch((scales_[p] += scale_step_) + 1024);
      __builtin_prefetch((zero_points_[p] += zero_point_step_) + 256);
    }
  }

  template <int kRows>
  INLINE void read_biases(Vec (&totals)[kRows][kCodeTileVectors]) const {
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kCodeTileVectors; ++v)
        totals[r][v] = load(biases_[v / kLineVectors] + lane(v));
  }

  template <int kRows>
  INLINE void write(const Vec (&totals)[kRows][kCodeTileVectors], Rows<float> out) const {
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kCodeTileVectors; ++v)
        store(out[r] + columns_[v / kLineVectors] + lane(v), totals[r][v]);
  }

 private:
  static constexpr int lane(int vector) { return vector % kLineVectors * kLanes; }

  StorageType scale_type_;
  int64_t scale_step_, zero_point_step_, columns_[kCodeTilePanels];
  const float* biases_[kCodeTilePanels];
  const char* scales_[kCodeTilePanels];
  const uint8_t* zero_points_[kCodeTilePanels];
};

template <int kRows, typename Codes>
NOINLINE void multiply_codes_in_floats(Rows<const float> x, const QuantizedMatrix& matrix,
                                       int64_t first, int64_t end, Rows<float> out) {
  constexpr int kVectors = kCodeTileVectors;
  CodeTile<Codes> tile(matrix, first, end);
  Vec sums[kRows][kVectors];
  tile.read_biases(sums);
  for (uint64_t k = 0, depth = matrix.depth; k < depth; tile.next_group()) {
    Vec scales[kVectors];
    Ints zero_points[kVectors];
    tile.read_scales(scales);
    UNROLLED for (int v = 0; v < kVectors; ++v)
      scales[v] *= Codes::kScaleFactor, zero_points[v] = tile.zero_points(v);
#pragma GCC unroll 1
    for (uint64_t group_end = std::min(k + matrix.group_size, depth); k < group_end; ++k) {
      uint64_t line = k / Codes::kPerLine * kPanelWidth;
      UNROLLED for (const Codes* lines : tile.lines) prefetch_codes(lines + line);
      Vec weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v)
        weights[v] =
            Codes::read(tile.words(v) + line, k % Codes::kPerLine, zero_points[v]) * scales[v];
      UNROLLED for (int r = 0; r < kRows; ++r)
        UNROLLED for (int v = 0; v < kVectors; ++v)
          sums[r][v] = fma(splat(x[r][k]), weights[v], sums[r][v]);
    }
  }
  tile.write(sums, out);
}

// sums[r] += the first `count` int16 of x[r] @ as many codes, and advances the tile past those.
//
// Unpacking is much of a short tile's work. So it masks the codes where they lie, keeps a sum for
// each of their places, and shifts those sums at the end.
template <int kRows, int kVectors, typename Codes>
INLINE void accumulate_codes(Ints (&sums)[kRows][kVectors], Rows<const float> x, int64_t count,
                             CodeTile<Codes>& tile) {
  constexpr int kPairs = Codes::kPerLine / 2;
  constexpr bool kIsShort = (kPairs - 1) * kRows * kVectors <= kRegisters * 3 / 8;
  Ints unshifted[kPairs][kRows][kVectors] = {};
#pragma GCC unroll 1
  for (const float* end = x.data + count / 2; x.data < end; x.data += kPairs) {
    UNROLLED for (int pair = 0; pair < kPairs; ++pair) {
      Ints codes[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v)
        codes[v] = kIsShort ? Codes::mask_pair(tile.words(v), pair)
                            : Codes::read_pair(tile.words(v), pair);
      auto& target = kIsShort && Codes::excess_bits(pair) ? unshifted[pair] : sums;
      UNROLLED for (int r = 0; r < kRows; ++r) {
        Ints value = Ints{} + load<int32_t>(x[r] + pair);
        UNROLLED for (int v = 0; v < kVectors; ++v)
          target[r][v] = add_pair_products(value, codes[v], target[r][v]);
      }
      // A tall tile has no registers for the line, so this makes GCC load it again.
      if (kRows > 4) asm volatile("" ::: "memory");
    }
    UNROLLED for (const Codes*& line : tile.lines) prefetch_codes(line), line += kPanelWidth;
  }
  UNROLLED for (int pair = 1; kIsShort && pair < kPairs - 1; ++pair)
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        sums[r][v] += unshifted[pair][r][v] >> Codes::excess_bits(pair);
}

template <int kRows, typename Codes>
NOINLINE void multiply_codes_in_integers(Rows<const float> runs, const QuantizedMatrix& matrix,
                                         int64_t first, int64_t end, Rows<float> out) {
  constexpr int kVectors = kCodeTileVectors;
  CodeTile<Codes> tile(matrix, first, end);
  Vec totals[kRows][kVectors];
  tile.read_biases(totals);
  const int64_t run_depth = matrix.run_depth, depth = matrix.depth, group_size = matrix.group_size;
  for (int64_t k = 0, group_end = group_size; k < depth; k += run_depth, runs = runs.from(1)) {
    if (k == group_end) tile.next_group(), group_end += group_size;
    Rows<const float> x = {runs.data, Run::kWords};
    // If both cannot fit in registers, spill the totals. GCC would spill the hotter sums instead.
    if (2 * kRows * kVectors > kRegisters / 2) asm volatile("" : "+m"(totals));
    Ints sums[kRows][kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Ints zero_points = tile.zero_points(v);
      UNROLLED for (int r = 0; r < kRows; ++r)
        sums[r][v] = zero_points * load<int32_t>(x[r] + Run::kStart);
    }
    accumulate_codes(sums, x, run_depth, tile);
    Vec scales[kVectors];
    tile.read_scales(scales);
    UNROLLED for (int r = 0; r < kRows; ++r)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        totals[r][v] = fma(__builtin_convertvector(sums[r][v], Vec) * scales[v],
                           splat(x[r][Run::kScale]), totals[r][v]);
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
  int64_t per_block = kBlockDepth / run_depth, count = ceil_div(depth, kBlockDepth) * per_block;
  Rows<float> runs = {scratch.floats(count * rows * Run::kWords), rows * Run::kWords};
  for_each_row(rows, depth, [&](int64_t row) {
    Rows<float> own = runs.from(0, row * Run::kWords);
    quantize_row<Int16>(x[row], depth, {own.data, per_block * own.stride});
    for (int64_t run = 0; run < count; ++run) {
      if (per_block == 2 && run % 2) {  // the second half of the block in the run before
        std::copy_n(own[run - 1] + Run::kLines / 2, Run::kLines / 2, own[run]);
        own[run][Run::kScale] = own[run - 1][Run::kScale];
      }
      own[run][Run::kStart] = bit_cast<float>(-sum_int16(own[run], run_depth));
    }
  });
  return runs;
}

void QuantizedMatrix::multiply(Rows<const float> x, int rows, int64_t first, int64_t end,
                               Rows<float> out, int64_t) const {
  with_codes([&](auto type) {
    using Codes = decltype(type);
    for (int64_t panel = first; panel < end; panel += kCodeTilePanels)
      // The tiles are of nearly equal height, as in panel.h.
      for (int row = 0, tiles = ceil_div(rows, kCodeTileRows); tiles > 0; --tiles) {
        int tile_rows = (rows - row + tiles - 1) / tiles;
        Rows<float> target = out.from(row, (panel - first) * kPanelWidth);
        with_constant<kCodeTileRows>(tile_rows, [&](auto height) {
          if constexpr (!std::is_same_v<Codes, Fp8Codes>)
            if (in_int16)
              return multiply_codes_in_integers<height, Codes>(x.from(0, row * Run::kWords), *this,
                                                               panel, end, target);
          multiply_codes_in_floats<height, Codes>(x.from(row), *this, panel, end, target);
        });
        row += tile_rows;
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
