// Mixtures of experts: routing, and a matmul whose rows are grouped by their expert.
//
// A pair is one row with one of its k experts, and is numbered row * k + the expert's rank. The
// experts' panels follow each other in one matrix, so a pair gets the bits of the dense matmul.
#pragma once

#include "matmul.h"
#include "sampling.h"

namespace {

void route(const float* logits, int32_t* experts, float* weights, int64_t rows, int64_t width,
           int64_t k, bool normalize) {
  for_each_row(rows, width, [=](int64_t row) {
    thread_local std::vector<int64_t> best;
    best.resize(k);
    const float* scores = logits + row * width;
    float* chosen = weights + row * k;
    top_k_row(scores, width, k, best.data());
    for (int64_t i = 0; i < k; ++i) experts[row * k + i] = best[i], chosen[i] = scores[best[i]];
    float peak = chosen[0];
    float total = normalize ? total_weight(chosen, k, peak, -kInfinity)
                            : total_weight(scores, width, peak, -kInfinity);
    for (int64_t i = 0; i < k; i += kLanes)
      store_up_to(chosen + i, k - i, exp(load_up_to(chosen + i, k - i, peak) - peak) / total);
  });
}

// The pairs in the order of their experts, cut into blocks as `linear` cuts its rows. A pair
// whose expert is negative is left out.
struct ExpertGroups {
  struct Block {
    int64_t expert, first, height;  // `first` is an index into `pairs`
  };
  std::vector<int64_t> pairs;
  std::vector<Block> blocks;

  ExpertGroups(const int32_t* experts, int64_t num_pairs, int64_t num_experts) : pairs(num_pairs) {
    std::vector<int64_t> places(num_experts);
    for (int64_t pair = 0; pair < num_pairs; ++pair)
      if (experts[pair] >= 0) ++places[experts[pair]];
    for (int64_t expert = 0, start = 0; expert < num_experts; ++expert) {
      int64_t count = std::exchange(places[expert], start);
      if (count == 0) continue;
      for (int64_t i = 0, cuts = std::max<int64_t>(1, count / kBlockRows); i < cuts; ++i) {
        int64_t top = count * i / cuts;
        blocks.push_back({expert, start + top, count * (i + 1) / cuts - top});
      }
      start += count;
    }
    for (int64_t pair = 0; pair < num_pairs; ++pair)
      if (experts[pair] >= 0) pairs[places[experts[pair]]++] = pair;
  }
};

// Multiplies each pair's input with its expert's `columns` columns. If `gated`, the input is the
// pair's row of x, and the result is its silu_mul. Otherwise x has a row for each pair.
template <typename Weights>
void grouped_linear(const float* x, const ExpertGroups& groups, int64_t k, Weights matrix,
                    int64_t columns, float* out, bool gated) {
  constexpr int kColumns = kMaxTilePanels * kPanelWidth;
  int64_t out_width = gated ? columns / 2 : columns, panels = ceil_div(out_width, kPanelWidth);
  int64_t expert_panels = ceil_div(columns, kPanelWidth), tasks = groups.blocks.size() * panels;
  auto panel_of = [&](int64_t task) {
    return groups.blocks[task / panels].expert * expert_panels + task % panels;
  };
  int64_t prepared = -1;
  Rows<const float> input = {};
  parallel_for(tasks, kMaxTilePanels, [=, &groups](int64_t task, int64_t end) mutable {
    // The `up` half may start inside a panel, and then spans one more.
    constexpr int kUpColumns = kColumns + kPanelWidth;
    alignas(64) float results[2 * kBlockRows][kColumns], ups[2 * kBlockRows][kUpColumns];
    for (int64_t count; task < end; task += count) {
      int64_t height = groups.blocks[task / panels].height, column = task % panels * kPanelWidth;
      const int64_t* pairs = &groups.pairs[groups.blocks[task / panels].first];
      if (std::exchange(prepared, task / panels) != task / panels) {
        thread_local Scratch scratch;
        Rows<float> gathered = {scratch.floats(height * matrix.depth), matrix.depth};
        for (int64_t i = 0; i < height; ++i)
          std::copy_n(x + (gated ? pairs[i] / k : pairs[i]) * matrix.depth, matrix.depth,
                      gathered[i]);
        input = matrix.prepare(gathered, height);
      }
      count = std::min(panels - task % panels, end - task);
      int64_t width = std::min(count * kPanelWidth, out_width - column);
      int64_t first = panel_of(task), next = task + count < tasks ? panel_of(task + count) : first;
      int64_t up = first + out_width / kPanelWidth, skipped = out_width % kPanelWidth;
      matrix.multiply(input, height, first, first + count, {results[0], kColumns},
                      gated ? up : next);
      if (gated)
        matrix.multiply(input, height, up, up + ceil_div(skipped + width, kPanelWidth),
                        {ups[0], kUpColumns}, next);
      for (int64_t i = 0; i < height; ++i) {
        if (gated) silu_mul_row(results[i], ups[i] + skipped, results[i], width);
        stream_copy(results[i], out + pairs[i] * out_width + column, width);
      }
    }
  });
}

// Adds up each row's k parts, [rows][k][width], in order and times their weights.
void weighted_sum(const float* parts, const float* weights, float* out, int64_t rows, int64_t k,
                  int64_t width) {
  stream_rows(out, rows, width, [=](int64_t row, float* sums) {
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      Vec sum = {};
      for (int64_t pair = row * k; pair < (row + 1) * k; ++pair)
        sum += load_up_to(parts + pair * width + i, left) * weights[pair];
      store_up_to(sums + i, left, sum);
    }
  });
}

}  // namespace
