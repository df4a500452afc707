// Turns the storage type of a matrix or a cache, known only at run time, into a template argument.
#pragma once

#include "attention.h"
#include "experts.h"
#include "matmul.h"
#include "one_row.h"
#include "quantized_matmul.h"

namespace {

template <typename Body>
void with_float_type(int storage, Body body) {
  storage == kFloat32 ? body(Float32{}) : storage == kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

// Python packs this struct and AnyCache, with a 64-bit word for each field.
struct AnyMatrix {
  int64_t storage;  // or, if the lines hold codes, the type that they are multiplied in
  void* lines;
  float* scales;
  const float* bias;
  int64_t columns, depth;
  // The rest is zero, unless the matrix was packed from a QuantizedWeight.
  CodeType code_type;
  int64_t group_size;
  StorageType scale_type;
  const uint8_t* zero_points;

  QuantizedMatrix quantized() const {
    return {code_type, storage == kInt16, lines, scale_type, scales, zero_points, bias,
            ceil_div(columns, kPanelWidth), depth, group_size};
  }

  template <typename Body>
  void visit(Body body) const {
    code_type == kNoCodes ? visit_plain(body) : body(quantized());
  }

  template <typename Body>
  void visit_plain(Body body) const {
    auto as = [&](auto type) {
      using Storage = decltype(type);
      body(Matrix<Storage>{static_cast<Storage*>(lines), scales, bias,
                           ceil_div(columns, kPanelWidth), depth});
    };
    storage == kInt16 ? as(Int16{}) : storage == kInt8 ? as(Int8{}) : with_float_type(storage, as);
  }
};

struct AnyCache {
  int64_t storage;
  void *keys, *values;
  int64_t layers, pages, kv_heads, head_dim;

  template <typename Body>
  void visit(int64_t layer, Body body) const {
    with_float_type(storage, [&](auto type) {
      using Storage = decltype(type);
      int64_t start = layer * pages * kv_heads * head_dim * kPageSize;
      body(LayerCache<Storage>{static_cast<Storage*>(keys) + start,
                               static_cast<Storage*>(values) + start, kv_heads, head_dim});
    });
  }
};

void any_linear(const AnyMatrix* matrix, const float* x, int64_t rows, float* out,
                Epilogue epilogue) {
  int64_t width = epilogue == kSiluMul ? matrix->columns / 2 : matrix->columns;
  matrix->visit([&](auto typed) {
    if constexpr (kHasOneRowKernel<decltype(typed)>)
      if (rows == 1 && shares_out_evenly(typed.panels))
        return linear_one_row(x, typed, out, width, epilogue);
    linear(x, rows, typed, out, width, epilogue);
  });
}

// `matrix` holds all the experts, each with `columns` columns and padded to whole panels.
void any_grouped_linear(const AnyMatrix* matrix, int64_t num_experts, int64_t columns,
                        const float* x, const int32_t* experts, int64_t rows, int64_t k, float* out,
                        bool gated) {
  ExpertGroups groups(experts, rows * k, num_experts);
  matrix->visit([&](auto typed) { grouped_linear(x, groups, k, typed, columns, out, gated); });
}

void any_rotate_and_store(const AnyCache* cache, int64_t layer, const float* qkv,
                          const float* cos_sin, int64_t rotary_dim, const float* qk_norm, float eps,
                          const int32_t* slots, float* q, int64_t rows, int64_t heads) {
  cache->visit(layer, [&](auto typed) {
    rotate_and_store(qkv, cos_sin, rotary_dim, qk_norm, eps, typed, slots, q, rows, heads);
  });
}

void any_attention(const AnyCache* cache, int64_t layer, const float* q,
                   const AttentionBatch* batch, int64_t heads, float* out) {
  cache->visit(layer, [&](auto typed) { attention(q, typed, *batch, heads, out); });
}

}  // namespace
