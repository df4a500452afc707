// Decoder layers in one call: the kernels of model/decoder.py's Layer, in the same order.
#pragma once

#include "dispatch.h"

namespace {

// The fields of interface.py's LayerWeights.
struct LayerWeights {
  const float *attention_norm, *qk_norm, *mlp_norm;
  AnyMatrix qkv, output, gate_up, down;
};

// Every width is of whole panels, so no row is padded.
void run_layers(const LayerWeights* layers, int64_t first, int64_t end, float eps, float* residual,
                const float* x, int64_t rows, const AnyCache* cache, const float* cos_sin,
                const int32_t* slots, const AttentionBatch* batch, float* out) {
  int64_t hidden = layers->qkv.depth, heads = layers->output.depth / cache->head_dim;
  int64_t widest = std::max({hidden, layers->qkv.columns, layers->down.depth});
  thread_local Scratch scratch;
  float *a = scratch.floats(2 * rows * widest), *b = a + rows * widest;  // each feeds the other
  for (int64_t i = first; i < end; ++i, x = out) {
    const LayerWeights& layer = layers[i];
    rms_norm(residual, x, layer.attention_norm, a, rows, hidden, eps);
    any_linear(&layer.qkv, a, rows, b, false);
    any_rotate_and_store(cache, i, b, cos_sin, layer.qk_norm, eps, slots, a, rows, heads);
    any_attention(cache, i, a, batch, heads, b);
    any_linear(&layer.output, b, rows, out, false);
    rms_norm(residual, out, layer.mlp_norm, a, rows, hidden, eps);
    any_linear(&layer.gate_up, a, rows, b, true);
    any_linear(&layer.down, b, rows, out, false);
  }
}

}  // namespace
