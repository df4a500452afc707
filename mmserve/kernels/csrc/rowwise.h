// Norms and activations.
#pragma once

#include "simd.h"
#include "threads.h"

namespace {

INLINE void add_row(float* x, const float* addend, int64_t width) {
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
    store_up_to(x + i, left, load_up_to(x + i, left) + load_up_to(addend + i, left));
}

void add(float* x, const float* addend, int64_t rows, int64_t width) {
  for_each_row(rows, width,
               [=](int64_t row) { add_row(x + row * width, addend + row * width, width); });
}

void rms_norm_row(const float* x, const float* weight, float* out, int64_t width, float eps) {
  RowSum squares;
  for (int64_t i = 0; i < width; i += kLanes) squares.add_square(load_up_to(x + i, width - i));
  float scale = 1.0f / std::sqrt(squares.total() / width + eps);
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
    store_up_to(out + i, left, load_up_to(x + i, left) * scale * load_up_to(weight + i, left));
}

// If `addend` is not null, it is first added to x in place.
void rms_norm(float* x, const float* addend, const float* weight, float* out, int64_t rows,
              int64_t width, float eps) {
  stream_rows(out, rows, width, [=](int64_t row, float* normed) {
    float* values = x + row * width;
    if (addend) add_row(values, addend + row * width, width);
    rms_norm_row(values, weight, normed, width, eps);
  });
}

void layer_norm(const float* x, const float* weight, const float* bias, float* out, int64_t rows,
                int64_t width, float eps) {
  stream_rows(out, rows, width, [=](int64_t row, float* normed) {
    const float* values = x + row * width;
    RowSum sum, squares;
    for (int64_t i = 0; i < width; i += kLanes) sum.add(load_up_to(values + i, width - i));
    float mean = sum.total() / width;
    for (int64_t i = 0; i < width; i += kLanes)
      squares.add_square(load_up_to(values + i, width - i, mean) - mean);
    float scale = 1.0f / std::sqrt(squares.total() / width + eps);
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      Vec scaled = (load_up_to(values + i, left) - mean) * scale * load_up_to(weight + i, left);
      store_up_to(normed + i, left, scaled + load_up_to(bias + i, left));
    }
  });
}

INLINE void silu_mul_row(const float* gates, const float* ups, float* out, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec gate = load_up_to(gates + i, width - i), up = load_up_to(ups + i, width - i);
    store_up_to(out + i, width - i, gate * sigmoid(gate) * up);
  }
}

void silu_mul(const float* gate_up, float* out, int64_t rows, int64_t width) {
  stream_rows(out, rows, width, [=](int64_t row, float* gated) {
    silu_mul_row(gate_up + 2 * row * width, gate_up + (2 * row + 1) * width, gated, width);
  });
}

enum Activation { kGelu, kGeluTanh, kQuickGelu };

INLINE Vec activated(Vec x, int activation) {
  if (activation == kQuickGelu) return x * sigmoid(1.702f * x);
  // (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 sqrt(2 / pi).
  if (activation == kGeluTanh) return x * sigmoid(1.59576912f * fma(0.044715f * x * x, x, x));
  for (int i = 0; i < kLanes; ++i) x[i] *= 0.5f * std::erfc(-0.70710678f * x[i]);
  return x;
}

void activate(float* x, int64_t rows, int64_t width, int activation) {
  for_each_row(rows, width, [=](int64_t row) {
    float* values = x + row * width;
    for (int64_t i = 0; i < width; i += kLanes)
      store_up_to(values + i, width - i, activated(load_up_to(values + i, width - i), activation));
  });
}

}  // namespace
