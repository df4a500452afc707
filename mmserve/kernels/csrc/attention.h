// Paged attention for prefill, decode and draft trees.
//
// A score is accumulated in order along head_dim, and an output along the keys in position order.
// The softmax is not online: it takes the whole row's maximum first. So no result depends on where
// a tile or a chunk of the prompt ends.
#pragma once

#include "cache.h"
#include "panel.h"

namespace {

constexpr int64_t kQueriesPerTask = 24;
constexpr int64_t kPagesAhead = 4;  // the prefetch distance
constexpr int64_t kMinKeysToSplit = 256;  // below this, a second parallel loop does not pay

// The fields of interface.py's AttentionBatch.
struct AttentionBatch {
  const int32_t *query_starts, *req_indexes, *page_table, *lengths, *tree_starts, *paths;
  int64_t sequences, table_width, path_width, first_key;

  const int32_t* pages(int64_t sequence) const {
    return page_table + req_indexes[sequence] * table_width;
  }
};

// Some rows of one sequence, with the query heads that share one KV head.
struct AttentionTask {
  int64_t sequence, kv_head, first_row, rows;
};

// Turns scores[first:length] into unnormalised weights, and returns their sum.
float softmax_weights(float* scores, int64_t first, int64_t length) {
  int64_t padded = round_up(length, kLanes);
  std::fill(scores, scores + first, -kInfinity);
  std::fill(scores + length, scores + padded, -kInfinity);
  float peak = row_max(scores, padded);
  RowSum sum;
  for (int64_t i = 0; i < padded; i += kLanes) {
    Vec weights = exp_up_to_88(load(scores + i) - peak);
    store(scores + i, weights), sum.add(weights);
  }
  return sum.total();
}

// One task's work, in two stages. Each can be cut up without changing a bit: the scores by pages,
// and the weighted sums by columns.
template <typename Storage>
class PagedAttention {
 public:
  int64_t num_queries, num_pages;

  // `next` is the task whose pages are prefetched at the end.
  PagedAttention(const LayerCache<Storage>& cache, const AttentionBatch& batch, int64_t heads,
                 const AttentionTask& task, const AttentionTask& next)
      : cache_(cache), batch_(batch), task_(task), next_(next), heads_(heads),
        group_(heads / cache.kv_heads), tree_start_(batch.tree_starts[task.sequence]),
        pages_(batch.pages(task.sequence)), lengths_(batch.lengths + task.first_row) {
    int64_t shared = tree_start_, extent = 0;
    for (int64_t row = 0; row < task.rows; ++row) {
      shared = std::min<int64_t>(shared, lengths_[row]);
      extent = std::max<int64_t>(extent, lengths_[row]);
      for (int64_t position = tree_start_; position < lengths_[row]; ++position)
        extent = std::max(extent, index_of(row, position) + 1);
    }
    shared_ = std::max(shared, batch.first_key);
    num_queries = task.rows * group_, num_pages = ceil_div(extent, kPageSize);
  }

  int64_t num_scores() const { return num_queries * num_pages * kPageSize; }

  // Scores whole pages, into [queries][slots]. An unwritten slot may give NaN, which is never read.
  void score(const float* q, int64_t first_page, int64_t end_page, float* all_scores) const {
    thread_local Scratch scratch;
    int64_t head_dim = cache_.head_dim;
    Rows<float> queries = {scratch.floats(num_queries * head_dim), head_dim};
    Rows<float> scores = {all_scores, num_pages * kPageSize};
    float scale = 1.0f / std::sqrt(static_cast<float>(head_dim));
    for (int64_t i = 0; i < num_queries; ++i)
      copy_scaled(q + offset_of(i), scale, queries[i], head_dim);
    for (int64_t p = first_page; p < end_page; p += kMaxTilePanels) {
      Panel<Storage> panels[kMaxTilePanels];
      int count = std::min<int64_t>(kMaxTilePanels, end_page - p);
      for (int i = 0; i < count; ++i)
        panels[i] = {cache_.key_panel(pages_[p + i], task_.kv_head), ahead_of(p + i)};
      multiply_panels(num_queries, queries, panels, count, head_dim, kFromZero,
                      scores.from(0, p * kPageSize));
    }
  }

  // Writes `width` columns of each query's output, from `first_column` on. Overwrites the scores.
  void weigh_values(float* all_scores, int64_t first_column, int64_t width, float* out) const {
    thread_local Scratch scratch;
    Rows<float> scores = {all_scores, num_pages * kPageSize};
    Rows<float> sums = {scratch.floats(num_queries * (width + 1) + batch_.path_width), width};
    float *totals = sums[num_queries], *path_scores = totals + num_queries;
    std::fill_n(sums.data, num_queries * width, 0.0f);

    // Move the scores of a tree node's ancestors to their positions, as plain decoding has them.
    for (int64_t i = 0; i < num_queries; ++i) {
      int64_t row = i / group_, start = tree_start_, depth = lengths_[row] - start;
      for (int64_t d = 0; d < depth; ++d) path_scores[d] = scores[i][index_of(row, start + d)];
      for (int64_t d = 0; d < depth; ++d) scores[i][start + d] = path_scores[d];
      totals[i] = softmax_weights(scores[i], batch_.first_key, lengths_[row]);
    }

    auto add_values = [&](int64_t first_query, int64_t count, int64_t position, int64_t slot,
                          int64_t num_slots, const Storage* upcoming) {
      for (int64_t column = first_column, end = column + width; column < end;) {
        Rows<float> target = sums.from(first_query, column - first_column);
        Panel<Storage> panels[kMaxTilePanels];
        int filled = 0;
        for (; filled < kMaxTilePanels && column < end; column += kPanelWidth)
          panels[filled++] = {cache_.value_line(slot, task_.kv_head, column),
                              upcoming + column * kPageSize};
        multiply_panels(count, scores.from(first_query, position), panels, filled, num_slots,
                        target, target);
      }
    };
    for (int64_t position = batch_.first_key, end; position < shared_; position = end) {
      end = std::min(shared_, (position / kPageSize + 1) * kPageSize);
      add_values(0, num_queries, position, slot_of(position), end - position,
                 ahead_of(num_pages + position / kPageSize));
    }
    for (int64_t row = 0; row < task_.rows; ++row)
      for (int64_t position = shared_; position < lengths_[row]; ++position)
        add_values(row * group_, group_, position, slot_of(index_of(row, position)), 1,
                   cache_.values);

    for (int64_t i = 0; i < num_queries; ++i) {
      copy_scaled(sums[i], totals[i] == 0 ? 0 : 1 / totals[i], sums[i], width);
      stream_copy(sums[i], out + offset_of(i) + first_column, width);
    }
  }

 private:
  INLINE int64_t index_of(int64_t row, int64_t position) const {
    if (position < tree_start_) return position;
    return batch_.paths[(task_.first_row + row) * batch_.path_width + position - tree_start_];
  }
  INLINE int64_t slot_of(int64_t index) const {
    return int64_t{pages_[index / kPageSize]} * kPageSize + index % kPageSize;
  }
  INLINE int64_t offset_of(int64_t query) const {
    int64_t row = task_.first_row + query / group_, head = task_.kv_head * group_ + query % group_;
    return (row * heads_ + head) * cache_.head_dim;
  }

  // Pages are prefetched in reading order: this task's keys, its values, then the next task's.
  INLINE const Storage* ahead_of(int64_t place) const {
    auto page_at = [&](const AttentionTask& of, int64_t count, int64_t i) {
      int32_t page = batch_.pages(of.sequence)[i < count ? i : i - count];
      return (i < count ? cache_.keys : cache_.values) + cache_.offset(page, of.kv_head);
    };
    place += kPagesAhead;
    if (place < 2 * num_pages) return page_at(task_, num_pages, place);
    int64_t next_pages = ceil_div(batch_.lengths[next_.first_row], kPageSize);
    return page_at(next_, next_pages, std::min(place - 2 * num_pages, 2 * next_pages - 1));
  }

  const LayerCache<Storage>& cache_;
  const AttentionBatch& batch_;
  const AttentionTask &task_, &next_;
  int64_t heads_, group_, tree_start_;
  int64_t shared_;  // every row sees the positions below this
  const int32_t *pages_, *lengths_;
};

// Gives each task to `parts` threads. Each repeats the softmax, which saves a third parallel loop.
template <typename Storage>
void attend_in_parts(const std::vector<PagedAttention<Storage>>& tasks, int64_t parts,
                     const float* q, int64_t head_dim, float* out) {
  thread_local Scratch shared;
  int64_t size = 0, count = tasks.size();
  for (auto& task : tasks) size = std::max(size, task.num_scores());
  Rows<float> scores = {shared.floats(count * size), size};
  parallel_for(count * parts, 1, [=, &tasks](int64_t i, int64_t) {
    int64_t pages = tasks[i / parts].num_pages, part = i % parts;
    tasks[i / parts].score(q, pages * part / parts, pages * (part + 1) / parts, scores[i / parts]);
  });
  int64_t panels = head_dim / kPanelWidth;
  parts = std::min(parts, panels);
  parallel_for(count * parts, 1, [=, &tasks](int64_t i, int64_t) {
    thread_local Scratch scratch;
    float* own = scratch.floats(size);
    std::copy_n(scores[i / parts], tasks[i / parts].num_scores(), own);
    int64_t first = panels * (i % parts) / parts, end = panels * (i % parts + 1) / parts;
    tasks[i / parts].weigh_values(own, first * kPanelWidth, (end - first) * kPanelWidth, out);
  });
}

template <typename Storage>
void attention(const float* q, LayerCache<Storage> cache, AttentionBatch batch, int64_t heads,
               float* out) {
  int64_t rows_per_task = std::max<int64_t>(1, kQueriesPerTask / (heads / cache.kv_heads));
  std::vector<AttentionTask> tasks;
  int64_t longest = 0;
  for (int64_t s = 0; s < batch.sequences; ++s)
    for (int64_t head = 0, end = batch.query_starts[s + 1]; head < cache.kv_heads; ++head)
      for (int64_t row = batch.query_starts[s]; row < end; row += rows_per_task) {
        tasks.push_back({s, head, row, std::min(rows_per_task, end - row)});
        longest = std::max<int64_t>(longest, batch.lengths[row]);
      }
  int64_t count = tasks.size(), threads = omp_get_max_threads();
  auto work_of = [&](int64_t i) {
    return PagedAttention(cache, batch, heads, tasks[i], tasks[std::min(i + 1, count - 1)]);
  };
  // One sequence that decodes has only as many tasks as KV heads, which would leave cores idle.
  if (count < 2 * threads && count % threads && longest >= kMinKeysToSplit) {
    std::vector<PagedAttention<Storage>> works;
    for (int64_t i = 0; i < count; ++i) works.push_back(work_of(i));
    return attend_in_parts(works, std::max<int64_t>(2, threads / count), q, cache.head_dim, out);
  }
  parallel_for(count, 1, [&](int64_t i, int64_t) {
    thread_local Scratch scratch;
    PagedAttention<Storage> work = work_of(i);
    float* scores = scratch.floats(work.num_scores());
    work.score(q, 0, work.num_pages, scores);
    work.weigh_values(scores, 0, cache.head_dim, out);
  });
}

}  // namespace
