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

template <typename Storage>
void attend(const float* q, const LayerCache<Storage>& cache, const AttentionBatch& batch,
            const AttentionTask& task, const AttentionTask& next, int64_t heads, float* out) {
  int64_t head_dim = cache.head_dim, group = heads / cache.kv_heads, head = task.kv_head;
  int64_t num_queries = task.rows * group, tree_start = batch.tree_starts[task.sequence];
  const int32_t *pages = batch.pages(task.sequence), *lengths = batch.lengths + task.first_row;
  auto index_of = [&](int64_t row, int64_t position) -> int64_t {
    if (position < tree_start) return position;
    return batch.paths[(task.first_row + row) * batch.path_width + position - tree_start];
  };
  auto slot_of = [&](int64_t index) {
    return int64_t{pages[index / kPageSize]} * kPageSize + index % kPageSize;
  };
  auto offset_of = [&](int64_t query) {
    return ((task.first_row + query / group) * heads + head * group + query % group) * head_dim;
  };

  int64_t shared = tree_start, extent = 0;  // every row sees the positions below `shared`
  for (int64_t row = 0; row < task.rows; ++row) {
    shared = std::min<int64_t>(shared, lengths[row]);
    extent = std::max<int64_t>(extent, lengths[row]);
    for (int64_t position = tree_start; position < lengths[row]; ++position)
      extent = std::max(extent, index_of(row, position) + 1);
  }
  shared = std::max(shared, batch.first_key);
  int64_t num_pages = ceil_div(extent, kPageSize), score_width = num_pages * kPageSize;

  // Pages are prefetched in reading order: this task's keys, its values, then the next task's.
  int64_t next_pages = ceil_div(batch.lengths[next.first_row], kPageSize);
  auto ahead_of = [&](int64_t place) {
    auto page_at = [&](const AttentionTask& of, int64_t count, int64_t i) {
      int32_t page = batch.pages(of.sequence)[i < count ? i : i - count];
      return (i < count ? cache.keys : cache.values) + cache.offset(page, of.kv_head);
    };
    place += kPagesAhead;
    if (place < 2 * num_pages) return page_at(task, num_pages, place);
    return page_at(next, next_pages, std::min(place - 2 * num_pages, 2 * next_pages - 1));
  };

  thread_local Scratch scratch;
  int64_t needed = num_queries * (2 * head_dim + score_width + 1) + batch.path_width;
  Rows<float> queries = {scratch.floats(needed), head_dim}, sums = queries.from(num_queries);
  Rows<float> scores = {sums[num_queries], score_width};
  float *totals = scores[num_queries], *path_scores = totals + num_queries;

  float scale = 1.0f / std::sqrt(static_cast<float>(head_dim));
  for (int64_t i = 0; i < num_queries; ++i)
    copy_scaled(q + offset_of(i), scale, queries[i], head_dim);
  std::fill_n(sums.data, num_queries * head_dim, 0.0f);

  // Score whole pages. An unwritten slot may give NaN, but that score is never read.
  Panel<Storage> panels[kMaxTilePanels];
  for (int64_t p = 0; p < num_pages; p += kMaxTilePanels) {
    int count = std::min<int64_t>(kMaxTilePanels, num_pages - p);
    for (int i = 0; i < count; ++i)
      panels[i] = {cache.key_panel(pages[p + i], head), ahead_of(p + i)};
    multiply_panels(num_queries, {queries.data, head_dim}, panels, count, head_dim, kFromZero,
                    scores.from(0, p * kPageSize));
  }

  // Move the scores of a tree node's ancestors to their positions, as plain decoding has them.
  for (int64_t i = 0; i < num_queries; ++i) {
    int64_t row = i / group, depth = lengths[row] - tree_start;
    for (int64_t d = 0; d < depth; ++d) path_scores[d] = scores[i][index_of(row, tree_start + d)];
    for (int64_t d = 0; d < depth; ++d) scores[i][tree_start + d] = path_scores[d];
    totals[i] = softmax_weights(scores[i], batch.first_key, lengths[row]);
  }

  auto add_values = [&](int64_t first_query, int64_t count, int64_t position, int64_t slot,
                        int64_t num_slots, const Storage* upcoming) {
    for (int64_t column = 0; column < head_dim;) {
      Rows<float> target = sums.from(first_query, column);
      int width = 0;
      for (; width < kMaxTilePanels && column < head_dim; column += kPanelWidth)
        panels[width++] = {cache.value_line(slot, head, column), upcoming + column * kPageSize};
      multiply_panels(count, {scores[first_query] + position, score_width}, panels, width,
                      num_slots, {target.data, head_dim}, target);
    }
  };
  for (int64_t position = batch.first_key, end; position < shared; position = end) {
    end = std::min(shared, (position / kPageSize + 1) * kPageSize);
    add_values(0, num_queries, position, slot_of(position), end - position,
               ahead_of(num_pages + position / kPageSize));
  }
  for (int64_t row = 0; row < task.rows; ++row)
    for (int64_t position = shared; position < lengths[row]; ++position)
      add_values(row * group, group, position, slot_of(index_of(row, position)), 1, cache.values);

  for (int64_t i = 0; i < num_queries; ++i) {
    copy_scaled(sums[i], totals[i] == 0 ? 0 : 1 / totals[i], sums[i], head_dim);
    stream_copy(sums[i], out + offset_of(i), head_dim);
  }
}

template <typename Storage>
void attention(const float* q, LayerCache<Storage> cache, AttentionBatch batch, int64_t heads,
               float* out) {
  int64_t rows_per_task = std::max<int64_t>(1, kQueriesPerTask / (heads / cache.kv_heads));
  std::vector<AttentionTask> tasks;
  for (int64_t s = 0; s < batch.sequences; ++s)
    for (int64_t head = 0, end = batch.query_starts[s + 1]; head < cache.kv_heads; ++head)
      for (int64_t row = batch.query_starts[s]; row < end; row += rows_per_task)
        tasks.push_back({s, head, row, std::min(rows_per_task, end - row)});
  int64_t count = tasks.size();
  parallel_for(count, 1, [=, tasks = tasks.data()](int64_t i, int64_t) {
    attend(q, cache, batch, tasks[i], tasks[std::min(i + 1, count - 1)], heads, out);
  });
}

}  // namespace
