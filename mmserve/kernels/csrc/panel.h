// The one multiply-accumulate loop, shared by matmul and attention.
//
// A panel is 16 columns of the right-hand matrix, laid out as [depth][16]; the depth is the K of
// the matmul. Vector lanes run across columns, and each output is accumulated in order along the
// depth, so neither blocking nor the vector width changes a bit. A tile is the rows and panels
// whose sums are in registers together.
#pragma once

#include "storage.h"

namespace {

constexpr int kMaxTileRows = 6;
constexpr int kMaxTilePanels = 4;

template <typename Storage>
constexpr bool kIsInteger = std::is_same_v<typename Storage::Sum, Ints>;

// How many panels a tile of this many rows spans. Its sums take up to three quarters of the
// registers.
constexpr int tile_panels(int rows) { return kLanes == 16 ? 4 : rows <= 2 ? 2 : 1; }

template <typename T>
struct Rows {
  T* data;
  int64_t stride;
  INLINE T* operator[](int64_t row) const { return data + row * stride; }
  INLINE Rows from(int64_t row, int64_t column = 0) const {
    return {(*this)[row] + column, stride};
  }
  INLINE operator Rows<const T>() const { return {data, stride}; }
};

constexpr float kZeroLines[kMaxTilePanels * kPanelWidth] = {};
constexpr Rows<const float> kFromZero = {kZeroLines, 0};

template <typename Storage>
struct Panel {
  const Storage* lines;
  const Storage* upcoming;  // the next panel to be read, which is prefetched meanwhile
};

// The tiles of a panel split its prefetching: each starts at its own byte, and advances by `pace`
// bytes for each line that it multiplies.
struct Prefetch {
  int64_t start, pace;
};

// sums[r] += x[r][0:count] @ that many lines of the panels side by side, from `first_line` on.
template <int kRows, int kVectors, typename Storage>
INLINE void accumulate(typename Storage::Sum (&sums)[kRows][kVectors], Rows<const float> x,
                       const Panel<Storage>* panels, int64_t first_line, int64_t count,
                       Prefetch prefetch) {
  using Sum = typename Storage::Sum;
  // Integers prefetch one pass ahead, which fits the first-level cache. A whole panel would not.
  constexpr int kLocality = kIsInteger<Storage> ? 3 : 2;
  int64_t fetched = prefetch.start + first_line * prefetch.pace;
#pragma GCC unroll 1
  for (int64_t k = 0; k < count; ++k, fetched += prefetch.pace) {
    Sum line[kVectors];
    UNROLLED for (int p = 0; p < kVectors / kLineVectors; ++p) {
      __builtin_prefetch(reinterpret_cast<const char*>(panels[p].upcoming) + fetched, 0, kLocality);
      Storage::read(panels[p].lines + (first_line + k) * kPanelWidth, line + p * kLineVectors);
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      Sum value = bit_cast<Sum>(Ints{} + load<int32_t>(x[r] + k));
      UNROLLED for (int v = 0; v < kVectors; ++v)
        sums[r][v] = Storage::multiply_add(value, line[v], sums[r][v]);
    }
  }
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls body with `count`, from 1 to kMax, as a compile-time constant.
template <int kMax, typename Body>
INLINE void with_constant(int count, Body body) {
  if constexpr (kMax > 1)
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  body(Constant<kMax>{});
}

// Calls body(width, start) on pieces that cover [first, end): of kWidth, then half that, and so on.
template <int kWidth, typename Body>
INLINE void in_pieces(int first, int end, Body body) {
  for (; first + kWidth <= end; first += kWidth) body(Constant<kWidth>{}, first);
  if constexpr (kWidth > 1) in_pieces<kWidth / 2>(first, end, body);
}

// Calls body(height, width, first row, first panel, prefetch) for each tile, with constant sizes.
// The tiles are of nearly equal height, as 4 + 4 rows run faster than 6 + 2.
template <typename Storage, typename Body>
INLINE void for_each_tile(int rows, int panels, int64_t lines, Body body) {
  if (rows == 0) return;
  int tiles = (rows + kMaxTileRows - 1) / kMaxTileRows, line_bytes = kPanelWidth * sizeof(Storage);
  Prefetch prefetch = {0, (line_bytes + tiles - 1) / tiles};
  for (int row = 0; tiles > 0; --tiles, prefetch.start += prefetch.pace * lines) {
    if (prefetch.start >= line_bytes * lines) prefetch = {0, 0};
    int tile_rows = (rows - row + tiles - 1) / tiles;
    with_constant<kMaxTileRows>(tile_rows, [&](auto height) {
      in_pieces<tile_panels(decltype(height)::value)>(
          0, panels, [&](auto width, int panel) { body(height, width, row, panel, prefetch); });
    });
    row += tile_rows;
  }
}

template <int kRows, int kVectors, typename Storage>
void multiply_tile(Rows<const float> x, const Panel<Storage>* panels, int64_t depth,
                   Rows<const float> start, Rows<float> out, Prefetch prefetch) {
  Vec sums[kRows][kVectors];
  UNROLLED for (int r = 0; r < kRows; ++r)
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = load(start[r] + v * kLanes);
  accumulate(sums, x, panels, 0, depth, prefetch);
  UNROLLED for (int r = 0; r < kRows; ++r)
    UNROLLED for (int v = 0; v < kVectors; ++v) store(out[r] + v * kLanes, sums[r][v]);
}

// out = start + x @ up to kMaxTilePanels panels side by side.
template <typename Storage>
void multiply_panels(int rows, Rows<const float> x, const Panel<Storage>* panels, int count,
                     int64_t depth, Rows<const float> start, Rows<float> out) {
  auto tile = [&](auto height, auto width, int row, int p, Prefetch ahead) {
    multiply_tile<height, width * kLineVectors>(x.from(row), panels + p, depth,
                                                start.from(row, p * kPanelWidth),
                                                out.from(row, p * kPanelWidth), ahead);
  };
  for_each_tile<Storage>(rows, count, depth, tile);
}

}  // namespace
