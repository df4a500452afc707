// The KV cache's layout, and the kernels that write to it.
//
// A page of one head's keys is one panel, [head_dim][16 slots]. A page of its values is
// head_dim / 16 panels, each [16 slots][16 columns]. Attention is then two panel matmuls.
#pragma once

#include "rowwise.h"
#include "storage.h"

namespace {

constexpr int kPageSize = kPanelWidth;

template <typename Storage>
struct LayerCache {
  Storage *keys, *values;
  int64_t kv_heads, head_dim;

  INLINE int64_t offset(int64_t page, int64_t head) const {
    return (page * kv_heads + head) * head_dim * kPageSize;
  }
  INLINE Storage* key_panel(int64_t page, int64_t head) const { return keys + offset(page, head); }
  // The line that holds 16 of a slot's values, from `column` on.
  INLINE Storage* value_line(int64_t slot, int64_t head, int64_t column) const {
    return values + offset(slot / kPageSize, head) + column * kPageSize +
           slot % kPageSize * kPanelWidth;
  }
};

// Applies the rotary embedding, in which element i pairs with element i + half.
void rotate(const float* x, const float* cosines, const float* sines, float* out, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    int64_t count = half - i;
    Vec a = load_up_to(x + i, count), b = load_up_to(x + half + i, count);
    Vec cos = load_up_to(cosines + i, count), sin = load_up_to(sines + i, count);
    store_up_to(out + i, count, a * cos - b * sin);
    store_up_to(out + half + i, count, b * cos + a * sin);
  }
}

INLINE void norm_and_rotate(const float* x, const float* norm_weight, float eps,
                            const float* cos_sin, int64_t rotary_dim, float* out,
                            int64_t head_dim) {
  if (norm_weight) rms_norm_row(x, norm_weight, out, head_dim, eps), x = out;
  else std::copy(x + rotary_dim, x + head_dim, out + rotary_dim);
  rotate(x, cos_sin, cos_sin + rotary_dim / 2, out, rotary_dim / 2);
}

template <typename Storage>
void rotate_and_store(const float* qkv, const float* cos_sin, int64_t rotary_dim,
                      const float* qk_norm, float eps, LayerCache<Storage> cache,
                      const int32_t* slots, float* q, int64_t rows, int64_t heads) {
  int64_t head_dim = cache.head_dim, width = (heads + 2 * cache.kv_heads) * head_dim;
  stream_rows(q, rows, heads * head_dim, [=](int64_t row, float* rotated) {
    const float *queries = qkv + row * width, *keys = queries + heads * head_dim;
    const float *values = keys + cache.kv_heads * head_dim, *angles = cos_sin + row * rotary_dim;
    for (int64_t head = 0; head < heads; ++head)
      norm_and_rotate(queries + head * head_dim, qk_norm, eps, angles, rotary_dim,
                      rotated + head * head_dim, head_dim);
    int64_t slot = slots[row];
    if (slot < 0) return;
    thread_local Scratch scratch;
    float* key = scratch.floats(head_dim);
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      norm_and_rotate(keys + head * head_dim, qk_norm ? qk_norm + head_dim : nullptr, eps, angles,
                      rotary_dim, key, head_dim);
      Storage* target = cache.key_panel(slot / kPageSize, head) + Storage::place(slot % kPageSize);
      for (int64_t column = 0; column < head_dim; column += kPanelWidth) {
        Storage::write(cache.value_line(slot, head, column), values + head * head_dim + column);
        Storage line[kPanelWidth];
        Storage::write(line, key + column);
        UNROLLED for (int i = 0; i < kPanelWidth; ++i)
          target[(column + i) * kPanelWidth] = line[Storage::place(i)];
      }
    }
  });
}

// `cache` is the first layer's; the others follow it, `pages` pages apart.
template <typename Storage>
void move_slots(LayerCache<Storage> cache, int64_t layers, int64_t pages, const int32_t* sources,
                const int32_t* targets, int64_t count) {
  std::vector<int32_t> from, to;  // most slots move onto themselves
  for (int64_t i = 0; i < count; ++i)
    if (sources[i] != targets[i]) from.push_back(sources[i]), to.push_back(targets[i]);
  if (from.empty()) return;
  sources = from.data(), targets = to.data(), count = from.size();
  int64_t slot_size = 2 * cache.kv_heads * cache.head_dim;
  for_each_row(layers, count * slot_size, [=](int64_t layer) {
    auto visit = [&](const int32_t* slots, auto on_element) {
      for (int64_t i = 0; i < count; ++i) {
        int64_t slot = layer * pages * kPageSize + slots[i];
        for (int64_t head = 0; head < cache.kv_heads; ++head) {
          Storage* key = cache.key_panel(slot / kPageSize, head) + Storage::place(slot % kPageSize);
          for (int64_t d = 0; d < cache.head_dim; ++d) {
            on_element(key[d * kPanelWidth]);
            on_element(cache.value_line(slot, head, d - d % kPanelWidth)[d % kPanelWidth]);
          }
        }
      }
    };
    std::vector<Storage> staged(count * slot_size);
    Storage *in = staged.data(), *out = staged.data();
    visit(sources, [&](Storage& element) { *in++ = element; });
    visit(targets, [&](Storage& element) { element = *out++; });
  });
}

}  // namespace
