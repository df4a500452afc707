// Linear layers on weights packed in panels, as floats or as integers.
#pragma once

#include "quantize.h"
#include "rowwise.h"

namespace {

// Input rows go in blocks of at least this many, which stay in the cache while all the weights are
// multiplied with them.
constexpr int64_t kBlockRows = 48;

// `scales` and `bias` are as wide as the panels, padding included, and may be null.
template <typename Storage>
struct Matrix {
  Storage* lines;
  float* scales;
  const float* bias;
  int64_t panels, depth;

  INLINE int64_t blocks() const { return ceil_div(depth, kBlockDepth); }
  INLINE int64_t panel_size() const {
    if constexpr (kIsInteger<Storage>) return blocks() * Block<Storage>::kLines * kPanelWidth;
    return depth * kPanelWidth;
  }

  // Packs one panel. Column c takes source[c * column_stride + k * depth_stride] at depth k.
  // 16-bit floats are packed by cpu_weights.py instead.
  void pack(int64_t panel, const float* source, int64_t columns, int64_t column_stride,
            int64_t depth_stride) const {
    thread_local Scratch scratch;
    int64_t first = panel * kPanelWidth, count = std::min<int64_t>(columns - first, kPanelWidth);
    int64_t padded = kIsInteger<Storage> ? blocks() * kBlockDepth : depth;
    Storage* target = lines + panel * panel_size();
    float* values = kIsInteger<Storage> ? scratch.floats(padded * kPanelWidth)
                                        : reinterpret_cast<float*>(target);
    int64_t filled = count < kPanelWidth ? 0 : depth;
    std::fill(values + filled * kPanelWidth, values + padded * kPanelWidth, 0.0f);
    source += first * column_stride;
    for (int64_t k = 0; k < depth; ++k, source += depth_stride) {
      float* line = values + k * kPanelWidth;
      if (column_stride == 1) copy_scaled(source, 1, line, count);
      else for (int64_t c = 0; c < count; ++c) line[c] = source[c * column_stride];
    }
    if constexpr (kIsInteger<Storage>)
      for (int c = 0; c < kPanelWidth; c += kLanes)
        store(scales + first + c,
              quantize_columns(reinterpret_cast<Vec*>(values + c), padded, target + c));
  }

  // Quantises the rows if the weights are integers. The result lasts until this thread's next call.
  Rows<const float> prepare(Rows<const float> x, int64_t rows) const {
    if constexpr (kIsInteger<Storage>) {
      thread_local Scratch scratch;
      constexpr int kWords = Block<Storage>::kWords;
      Rows<float> quantized = {scratch.floats(blocks() * rows * kWords), rows * kWords};
      for_each_row(rows, depth, [=, depth = depth](int64_t row) {
        quantize_row<Storage>(x[row], depth, quantized.from(0, row * kWords));
      });
      return quantized;
    }
    return x;
  }

  // Multiplies prepared rows with the panels in [first, end), and writes those columns to `out`.
  // Meanwhile it prefetches as many panels, from `upcoming` on.
  void multiply(Rows<const float> x, int rows, int64_t first, int64_t end, Rows<float> out,
                int64_t upcoming) const {
    for (int64_t p = first; p < end; p += kMaxTilePanels) {
      int64_t count = std::min<int64_t>(kMaxTilePanels, end - p), column = p * kPanelWidth;
      Panel<Storage> group[kMaxTilePanels];
      for (int64_t i = 0; i < count; ++i) {
        int64_t next = upcoming + p + i - first;
        if (next >= panels) next = p + i;
        group[i] = {lines + (p + i) * panel_size(), lines + next * panel_size()};
      }
      const float* start = bias ? bias + column : kZeroLines;
      if constexpr (kIsInteger<Storage>)
        multiply_integer_panels(rows, x, group, count, depth, scales + column, start, out);
      else
        multiply_panels(rows, x, group, count, depth, {start, 0}, out);
      out = out.from(0, kMaxTilePanels * kPanelWidth);
    }
  }

  // For a caller that goes through the panels in order.
  void multiply(Rows<const float> x, int rows, int64_t first, int64_t end, Rows<float> out) const {
    multiply(x, rows, first, end, out, std::min(end, first + kMaxTilePanels));
  }
};

// `weight` is [columns][depth], with any strides.
template <typename Storage>
void pack_integers(const float* weight, int64_t columns, int64_t column_stride,
                   int64_t depth_stride, Matrix<Storage> matrix) {
  for_each_row(matrix.panels, matrix.panel_size(), [&](int64_t panel) {
    matrix.pack(panel, weight, columns, column_stride, depth_stride);
  });
}

// How many blocks to cut the rows into. A taller block reads the weights less often, but has to
// stay in the second-level cache. Each thread gets whole blocks if there are enough rows.
INLINE int64_t count_row_blocks(int64_t rows, int64_t depth) {
  constexpr int64_t kBlockValues = 256 * 1024;
  int64_t tallest = std::clamp<int64_t>(kBlockValues / depth, 2 * kBlockRows, 4 * kBlockRows);
  int64_t fewest = ceil_div(rows, tallest), threads = omp_get_max_threads();
  return std::max<int64_t>({1, fewest, std::min(round_up(fewest, threads), rows / kBlockRows)});
}

// Applies the epilogue to part of a row. `ups` is read only with a gate.
INLINE void write_results(float* results, const float* ups, float* target, int64_t width,
                          Epilogue epilogue) {
  if (epilogue == kSiluMul) silu_mul_row(results, ups, results, width);
  if (epilogue >= kGelu) activate_row(results, width, epilogue);
  if (epilogue == kAdd) add_row(target, results, width);
  else stream_copy(results, target, width);
}

// `out` is [rows][out_width], with no padding.
template <typename Weights>  // a Matrix or a QuantizedMatrix
void linear(const float* x, int64_t rows, Weights matrix, float* out, int64_t out_width,
            Epilogue epilogue) {
  constexpr int kColumns = kMaxTilePanels * kPanelWidth;
  int64_t blocks = count_row_blocks(rows, matrix.depth), prepared = -1;
  bool gated = epilogue == kSiluMul;
  int64_t panels = gated ? matrix.panels / 2 : matrix.panels;
  Rows<const float> input = {};
  // Two threads each prepare the rows for themselves, which is faster than passing them between
  // cores. With many, that would be much of each one's work.
  if (blocks == 1 && omp_get_max_threads() > 2)
    input = matrix.prepare({x, matrix.depth}, rows), prepared = 0;
  parallel_for(blocks * panels, kMaxTilePanels, [=](int64_t task, int64_t end) mutable {
    thread_local Scratch scratch;
    for (int64_t count; task < end; task += count) {
      int64_t block = task / panels, first = task % panels;
      int64_t top = rows * block / blocks, height = rows * (block + 1) / blocks - top;
      count = std::min(panels - first, end - task);
      if (std::exchange(prepared, block) != block)
        input = matrix.prepare({x + top * matrix.depth, matrix.depth}, height);
      Rows<float> results = {scratch.floats(2 * height * kColumns), kColumns};
      Rows<float> ups = results.from(height);
      int64_t next = first + count;
      matrix.multiply(input, height, first, next, results, gated ? panels + first : next);
      if (gated) matrix.multiply(input, height, panels + first, panels + next, ups, next);
      int64_t column = first * kPanelWidth;
      int64_t width = std::min(count * kPanelWidth, out_width - column);
      for (int64_t row = 0; row < height; ++row)
        write_results(results[row], ups[row], out + (top + row) * out_width + column, width,
                      epilogue);
    }
  });
}

}  // namespace
