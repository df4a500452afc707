// LoRA: out += scale * (b @ (a @ x)), where each row takes the factors in its own slot.
//
// Both products are panel.h's float matmul, on rows that are grouped by slot as they are by expert.
// In a slot, the parts' factors follow each other at the adapter's own ranks: each `a` as panels of
// 16 ranks, and each `b` as panels of 16 outputs whose depth is the rank.
#pragma once

#include "experts.h"

namespace {

// Python packs this struct, with a 64-bit word for each field.
struct LoraSlots {
  StorageType storage;
  const void *a, *b;
  int64_t a_stride, b_stride;  // from one slot to the next, in elements
  const int32_t* ranks;        // [slots][parts]
  const float* scales;         // [slots][parts]
  int64_t slots, parts, in_features;
};

// One call's work, cut into tasks for the threads. `shrink` is a @ x, and `expand` adds b @ that.
template <typename Storage>
class LoraBatch {
 public:
  LoraBatch(const LoraSlots& lora, const int64_t* part_sizes, const ExpertGroups& groups)
      : depth_(lora.in_features) {
    for (int64_t part = 0; part < lora.parts; ++part) out_width_ += part_sizes[part];
    for (auto [slot, first, height] : groups.blocks) {
      const int32_t* ranks = lora.ranks + slot * lora.parts;
      int64_t panels = 0;
      for (int64_t i = 0; i < lora.parts; ++i) panels += ceil_div(ranks[i], kPanelWidth);
      Task task = {&groups.pairs[first], height, shrunk_size_, panels * kPanelWidth};
      shrunk_size_ += height * task.shrunk_width;
      plan_shrinks(task, static_cast<const Storage*>(lora.a) + slot * lora.a_stride, panels);
      const Storage* b = static_cast<const Storage*>(lora.b) + slot * lora.b_stride;
      for (int64_t part = 0, column = 0; part < lora.parts; column += part_sizes[part++]) {
        int64_t rank = ranks[part], size = part_sizes[part];
        float scale = lora.scales[slot * lora.parts + part];
        for (int64_t done = 0; rank && done < size; done += kExpandColumns)
          expands_.push_back({task, b + done * rank, rank, column + done,
                              std::min(kExpandColumns, size - done), scale});
        b += round_up(size, kPanelWidth) * rank;
        task.shrunk_start += round_up(rank, kPanelWidth);
      }
    }
  }

  void run(const float* x, float* out) const {
    if (expands_.empty()) return;
    thread_local Scratch scratch;
    float* shrunk = scratch.floats(shrunk_size_);
    parallel_for(shrinks_.size(), 1, [=](int64_t i, int64_t) { shrink(shrinks_[i], x, shrunk); });
    parallel_for(expands_.size(), 1, [=](int64_t i, int64_t) { expand(expands_[i], shrunk, out); });
  }

 private:
  static constexpr int64_t kExpandColumns = 512, kPrefetchElements = 2048 / sizeof(Storage);

  struct Task {
    const int64_t* rows;  // in ascending order
    int64_t height;
    int64_t shrunk_start, shrunk_width;  // where these rows' a @ x lies
  };
  struct Shrink : Task {
    const Storage* a;
    int64_t panels;
  };
  struct Expand : Task {
    const Storage* b;
    int64_t rank, column, width;
    float scale;
  };

  void plan_shrinks(Task task, const Storage* a, int64_t panels) {
    for (int64_t p = 0; p < panels; p += kMaxTilePanels) {
      int64_t count = std::min<int64_t>(kMaxTilePanels, panels - p);
      shrinks_.push_back({task, a + p * kPanelWidth * depth_, count});
      task.shrunk_start += count * kPanelWidth;
    }
  }

  // out = x @ `count` successive panels.
  static void multiply(int rows, Rows<const float> x, const Storage* lines, int count,
                       int64_t depth, Rows<float> out) {
    Panel<Storage> panels[kMaxTilePanels];
    for (int p = 0; p < count; ++p, lines += depth * kPanelWidth)
      panels[p] = {lines, lines + kPrefetchElements};
    multiply_panels(rows, x, panels, count, depth, kFromZero, out);
  }

  void shrink(const Shrink& task, const float* x, float* shrunk) const {
    Rows<const float> input = {x + task.rows[0] * depth_, depth_};
    if (task.rows[task.height - 1] - task.rows[0] >= task.height) {  // other rows lie between them
      thread_local Scratch scratch;
      float* gathered = scratch.floats(task.height * depth_);
      for (int64_t i = 0; i < task.height; ++i)
        std::copy_n(x + task.rows[i] * depth_, depth_, gathered + i * depth_);
      input.data = gathered;
    }
    multiply(task.height, input, task.a, task.panels, depth_,
             {shrunk + task.shrunk_start, task.shrunk_width});
  }

  void expand(const Expand& task, const float* shrunk, float* out) const {
    constexpr int64_t kColumns = kMaxTilePanels * kPanelWidth;
    Rows<const float> input = {shrunk + task.shrunk_start, task.shrunk_width};
    alignas(64) float sums[kMaxTileRows][kColumns];
    for (int64_t top = 0; top < task.height; top += kMaxTileRows) {
      int height = std::min<int64_t>(kMaxTileRows, task.height - top);
      for (int64_t done = 0; done < task.width; done += kColumns) {
        int64_t width = std::min(kColumns, task.width - done);
        multiply(height, input.from(top), task.b + done * task.rank, ceil_div(width, kPanelWidth),
                 task.rank, {sums[0], kColumns});
        for (int r = 0; r < height; ++r) {
          float* target = out + task.rows[top + r] * out_width_ + task.column + done;
          for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
            __builtin_prefetch(target + i + 2 * kColumns);
            Vec sum = fma(load(sums[r] + i), splat(task.scale), load_up_to(target + i, left));
            store_up_to(target + i, left, sum);
          }
        }
      }
    }
  }

  int64_t depth_, out_width_ = 0, shrunk_size_ = 0;
  std::vector<Shrink> shrinks_;
  std::vector<Expand> expands_;
};

void add_lora(const LoraSlots* lora, const int64_t* part_sizes, float* out, const float* x,
              const int32_t* slots, int64_t rows) {
  if (std::all_of(slots, slots + rows, [](int32_t slot) { return slot < 0; })) return;
  ExpertGroups groups(slots, rows, lora->slots);
  if (lora->storage == kFloat32) LoraBatch<Float32>(*lora, part_sizes, groups).run(x, out);
  else LoraBatch<Float16>(*lora, part_sizes, groups).run(x, out);
}

}  // namespace
