// A vision tower's attention, in which each patch sees its whole window.
//
// One head's keys are packed as a matrix, and its values as another. Attention is then two linear
// layers around a softmax, run on few enough queries at a time that the scores stay in the cache.
#pragma once

#include "attention.h"
#include "matmul.h"

namespace {

// A head's rows lie too far apart for the processor to prefetch them by itself.
INLINE void prefetch_row(const float* row, int64_t width) {
  for (int64_t i = 0; i < width; i += kPanelWidth) __builtin_prefetch(row + i, 0, 2);
}

// One thread's copy of one head of one window.
template <typename Storage>
class WindowHead {
 public:
  // `k` and `v` are the first patch's, and patches lie `stride` apart.
  void pack(const float* k, const float* v, int64_t stride, int64_t length, int64_t head_dim) {
    keys_ = allocate(key_memory_, length, head_dim);
    values_ = allocate(value_memory_, head_dim, length);
    for (int64_t p = 0, row = 0; p < keys_.panels; ++p) {
      for (; row < std::min(length, (p + 2) * kPanelWidth); ++row)
        prefetch_row(k + row * stride, head_dim), prefetch_row(v + row * stride, head_dim);
      keys_.pack(p, k, length, stride, 1);
    }
    for (int64_t p = 0; p < values_.panels; ++p) values_.pack(p, v, head_dim, 1, stride);
  }

  void attend(Rows<const float> q, int rows, Rows<float> out) {
    int64_t head_dim = keys_.depth, length = values_.depth;
    // One line of padding keeps the rows of scores from mapping to the same cache sets.
    int64_t narrow = values_.panels * kPanelWidth, wide = (keys_.panels + 1) * kPanelWidth;
    Rows<float> vectors = {row_memory_.floats(rows * (narrow + wide)), narrow};
    Rows<float> scores = {vectors[rows], wide};
    auto for_rows = [&](auto body) {
      for (int row = 0; row < rows; ++row) body(row);
    };
    float scale = 1 / std::sqrt(static_cast<float>(head_dim)), totals[kQueriesPerTask];
    for_rows([&](int row) { copy_scaled(q[row], scale, vectors[row], head_dim); });
    keys_.multiply(keys_.prepare(vectors, rows), rows, 0, keys_.panels, scores);
    for_rows([&](int row) {
      prefetch_row(q[rows + row], head_dim);  // for the next task
      totals[row] = softmax_weights(scores[row], 0, length);
    });
    values_.multiply(values_.prepare(scores, rows), rows, 0, values_.panels, vectors);
    for_rows([&](int row) {
      copy_scaled(vectors[row], 1 / totals[row], vectors[row], head_dim);
      stream_copy(vectors[row], out[row], head_dim);
    });
  }

 private:
  static Matrix<Storage> allocate(Scratch& memory, int64_t columns, int64_t depth) {
    Matrix<Storage> matrix = {nullptr, nullptr, nullptr, ceil_div(columns, kPanelWidth), depth};
    static_assert(sizeof(Storage) == sizeof(float));
    matrix.scales = memory.floats(matrix.panels * (kPanelWidth + matrix.panel_size()));
    matrix.lines = reinterpret_cast<Storage*>(matrix.scales + matrix.panels * kPanelWidth);
    return matrix;
  }

  Matrix<Storage> keys_, values_;
  Scratch key_memory_, value_memory_, row_memory_;
};

// qkv is [patches][3][heads][head_dim], and `rotation` is [2][patches][head_dim / 2] or null.
// A call does slice `part` of `parts` equal slices of the work. The first also rotates q and k.
template <typename Storage>
void varlen_attention(float* qkv, const float* rotation, const int32_t* starts, int64_t windows,
                      int64_t heads, int64_t head_dim, float* out, int64_t part, int64_t parts) {
  int64_t patches = starts[windows], width = heads * head_dim, stride = 3 * width;
  if (rotation && part == 0)
    for_each_row(patches, stride, [=](int64_t patch) {
      const float* cos = rotation + patch * head_dim / 2;
      for (float *x = qkv + patch * stride, *end = x + 2 * width; x < end; x += head_dim)
        rotate(x, cos, cos + patches * head_dim / 2, x, head_dim / 2);
    });

  std::vector<AttentionTask> tasks;
  for (int64_t window = 0; window < windows; ++window)
    for (int64_t head = 0, end = starts[window + 1]; head < heads; ++head)
      for (int64_t row = starts[window]; row < end; row += kQueriesPerTask)
        tasks.push_back({window, head, row, std::min(kQueriesPerTask, end - row)});
  const float* held = nullptr;  // the keys that this thread packed last
  int64_t first = tasks.size() * part / parts, last = tasks.size() * (part + 1) / parts;
  parallel_for(last - first, 1, [=, &tasks](int64_t task, int64_t) mutable {
    thread_local WindowHead<Storage> packed;
    auto [window, head, row, rows] = tasks[first + task];
    const float *q = qkv + head * head_dim, *k = q + starts[window] * stride + width;
    if (std::exchange(held, k) != k)
      packed.pack(k, k + width, stride, starts[window + 1] - starts[window], head_dim);
    packed.attend({q + row * stride, stride}, rows, {out + row * width + head * head_dim, width});
  });
}

}  // namespace
