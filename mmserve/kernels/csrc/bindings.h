// The functions that Python calls. They trust it to have checked the tensors' types and shapes.
#pragma once

#include "python.h"
// Python's header has to come first.
#include "delta_net.h"
#include "dispatch.h"
#include "lora.h"
#include "penalties.h"
#include "sampling.h"
#include "trees.h"
#include "window_attention.h"

namespace {

using Size = int64_t;
using In = const float*;
using Indexes = const int32_t*;

Module bind_kernels(const char* name) {
  Module module(name);
  module.def("pack_integers", +[](const AnyMatrix* matrix, In weight, Size column_stride,
                                  Size depth_stride) {
    matrix->visit_plain([&](auto typed) {
      if constexpr (kIsInteger<std::remove_pointer_t<decltype(typed.lines)>>)
        pack_integers(weight, matrix->columns, column_stride, depth_stride, typed);
    });
  });
  module.def("pack_codes", +[](const AnyMatrix* matrix, const uint8_t* codes, Size column_stride,
                               Size depth_stride) {
    pack_codes(codes, matrix->columns, column_stride, depth_stride, matrix->quantized());
  });
  module.def("linear", any_linear);
  module.def("add_lora", add_lora);
  module.def("varlen_attention_in_float32", varlen_attention<Float32>);
  module.def("varlen_attention_in_int16", varlen_attention<Int16>);
  module.def("add", add);
  module.def("concat", concat);
  module.def("rms_norm", rms_norm);
  module.def("layer_norm", layer_norm);
  module.def("silu_mul", silu_mul);
  module.def("sigmoid_mul", sigmoid_mul);
  module.def("activate", activate);
  module.def("rotate_and_store", any_rotate_and_store);
  module.def("attention", any_attention);
  module.def("move_slots", +[](const AnyCache* cache, Indexes sources, Indexes targets,
                               Size count) {
    cache->visit(0, [&](auto typed) {
      move_slots(typed, cache->layers, cache->pages, sources, targets, count);
    });
  });
  module.def("delta_net", delta_net);
  module.def("replay_delta_net", replay_delta_net);
  module.def("route", route);
  module.def("grouped_linear", any_grouped_linear);
  module.def("weighted_sum", weighted_sum);
  module.def("apply_penalties", apply_penalties);
  module.def("apply_bitmask", apply_bitmask);
  module.def("sample", +[](In logits, In temperatures, const int64_t* rng_keys,
                           Indexes output_indexes, Indexes top_k, In top_p, In min_p, int64_t* out,
                           Size rows, Size width) {
    sample(logits, {temperatures, rng_keys, output_indexes}, top_k, top_p, min_p, out, rows, width);
  });
  module.def("perturb", +[](In logits, In temperatures, const int64_t* rng_keys,
                            Indexes output_indexes, Indexes token_ids, float* out, Size rows,
                            Size width) {
    perturb(logits, {temperatures, rng_keys, output_indexes}, token_ids, out, rows, width);
  });
  module.def("log_sum_exp", log_sum_exp);
  module.def("top_k", top_k);
  module.def("read_tables", read_tables);
  module.def("tree_metadata", tree_metadata);
  module.def("start_trees", start_trees);
  module.def("add_children", add_children);
  module.def("advance_frontier", advance_frontier);
  module.def("finish_trees", finish_trees);
  module.def("verify_trees", verify_trees);
  module.def("replay", replay);
  return module;
}

}  // namespace
