// The functions that cpu.py calls. It answers for the tensors' types and shapes.
#pragma once

#include "python.h"
// Python's header has to come first.
#include "sampling.h"
#include "window_attention.h"

namespace {

using Size = int64_t;
using In = const float*;
using Indexes = const int32_t*;

// The codes of cpu.py's storage types.
enum { kFloat32, kBFloat16, kFloat16, kInt16, kInt8 };

template <typename Body>
void with_cache(int storage, void* keys, void* values, Size kv_heads, Size head_dim, Body body) {
  auto as = [&](auto type) {
    using Storage = decltype(type);
    body(LayerCache<Storage>{static_cast<Storage*>(keys), static_cast<Storage*>(values), kv_heads,
                             head_dim});
  };
  storage == kFloat32 ? as(Float32{}) : storage == kBFloat16 ? as(BFloat16{}) : as(Float16{});
}

template <typename Body>
void with_matrix(int storage, void* lines, float* scales, In bias, Size columns, Size depth, Body body) {
  auto as = [&](auto type) {
    using Storage = decltype(type);
    body(Matrix<Storage>{static_cast<Storage*>(lines), scales, bias, ceil_div(columns, kPanelWidth),
                         depth});
  };
  if (storage >= kInt16) return storage == kInt16 ? as(Int16{}) : as(Int8{});
  storage == kFloat32 ? as(Float32{}) : storage == kBFloat16 ? as(BFloat16{}) : as(Float16{});
}

Module bind_kernels(const char* name) {
  Module module(name);
  module.def("pack_integers", +[](int storage, void* lines, float* scales, In weight, Size columns,
                                  Size depth) {
    with_matrix(storage, lines, scales, nullptr, columns, depth, [&](auto matrix) {
      if constexpr (kIsInteger<std::remove_pointer_t<decltype(matrix.lines)>>)
        pack_integers(weight, columns, matrix);
    });
  });
  module.def("linear", +[](int storage, void* lines, float* scales, In bias, Size columns, Size depth,
                           In x, Size rows, float* out) {
    with_matrix(storage, lines, scales, bias, columns, depth,
                [&](auto matrix) { linear(x, rows, matrix, out); });
  });
  module.def("attend_windows_in_float32", attend_windows<Float32>);
  module.def("attend_windows_in_int16", attend_windows<Int16>);
  module.def("rms_norm", rms_norm);
  module.def("silu_mul", silu_mul);
  module.def("activate", activate);
  module.def("rotate_and_store",
             +[](int storage, void* keys, void* values, Size kv_heads, Size head_dim, In qkv, In cos_sin,
                 In qk_norm, float eps, Indexes slots, float* q, Size rows, Size heads) {
    with_cache(storage, keys, values, kv_heads, head_dim, [&](auto cache) {
      rotate_and_store(qkv, cos_sin, qk_norm, eps, cache, slots, q, rows, heads);
    });
  });
  module.def("attention",
             +[](int storage, void* keys, void* values, Size kv_heads, Size head_dim, In q,
                 Indexes query_starts, Indexes table_rows, Indexes page_table, Indexes lengths,
                 Indexes tree_starts, Indexes paths, Size sequences, Size table_width,
                 Size path_width, Size first_key, Size heads, float* out) {
    AttentionBatch batch = {query_starts, table_rows, page_table,  lengths,    tree_starts,
                            paths,        sequences,  table_width, path_width, first_key};
    with_cache(storage, keys, values, kv_heads, head_dim,
               [&](auto cache) { attention(q, cache, batch, heads, out); });
  });
  module.def("move_slots", +[](int storage, void* keys, void* values, Size kv_heads, Size head_dim,
                               Size layers, Size pages, Indexes sources, Indexes targets, Size count) {
    with_cache(storage, keys, values, kv_heads, head_dim,
               [&](auto cache) { move_slots(cache, layers, pages, sources, targets, count); });
  });
  module.def("sample", +[](In logits, In temperatures, const int64_t* streams, Indexes steps,
                           Indexes top_k, In top_p, In min_p, int64_t* out, Size rows, Size width) {
    sample(logits, {temperatures, streams, steps}, top_k, top_p, min_p, out, rows, width);
  });
  module.def("perturb", +[](In logits, In temperatures, const int64_t* streams, Indexes steps,
                            Indexes token_ids, float* out, Size rows, Size width) {
    perturb(logits, {temperatures, streams, steps}, token_ids, out, rows, width);
  });
  module.def("log_sum_exp", log_sum_exp);
  module.def("top_k", top_k);
  return module;
}

}  // namespace
