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

// Python packs an array of these.
struct ConcatPart {
  const float* values;
  int64_t width;
};

void concat(const ConcatPart* parts, int64_t count, float* out, int64_t rows, int64_t width) {
  for_each_row(rows, width, [=](int64_t row) {
    float* target = out + row * width;
    for (const ConcatPart* part = parts; part < parts + count; target += part++->width)
      stream_copy(part->values + row * part->width, target, part->width);
  });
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

// x = x * sigmoid(gate) + addend. `gate_width` is `width` or 1, and `addend` may be null.
void sigmoid_mul(float* x, const float* gate, int64_t gate_width, const float* addend, int64_t rows,
                 int64_t width) {
  for_each_row(rows, width, [=](int64_t row) {
    float* values = x + row * width;
    const float* gates = gate + row * gate_width;
    if (gate_width == 1) copy_scaled(values, sigmoid(splat(*gates))[0], values, width);
    else
      for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
        store_up_to(values + i, left,
                    load_up_to(values + i, left) * sigmoid(load_up_to(gates + i, left)));
    if (addend) add_row(values, addend + row * width, width);
  });
}

// The exact GELU, within 0.7 units in the last place. libm's erfc would depend on the processor.
//
// gelu(x) = max(x, 0) - |x| * Q(|x|), where Q is the upper tail of the normal distribution. Q spans
// 47 orders of magnitude before the term vanishes in a float, but its 64th root is smooth enough
// for one polynomial. Doubles keep the rounding errors small through the six squarings.
INLINE Vec gelu(Vec x) {
  constexpr float kLimit = 14.5f;
  // Interpolates Q(kLimit * (u + 1) / 2) ** (1 / 64) at 21 Chebyshev nodes. Highest power first.
  constexpr double kTerms[] = {
      2.585756508207745e-05, -1.081771493627295e-05, -1.568861299240346e-04,
      1.339435132085751e-04, 2.518270661957410e-04, -2.439118315387522e-04,
      -2.206485625369078e-04, 1.942979822126258e-04, 2.056746731145456e-04,
      -2.747306215511163e-04, 2.667440765637019e-04, -4.139008071315997e-04,
      -2.351163553045390e-04, 9.296892569862153e-04, 7.290681370625002e-03,
      -2.292527452118280e-02, -2.090197389936348e-02, 1.494237516569894e-01,
      -3.412161784907818e-02, -5.299750270144392e-01, 6.336614910266978e-01,
  };
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  Doubles size = __builtin_convertvector(select(abs(x) > kLimit, splat(kLimit), abs(x)), Doubles);
  Doubles u = size * (2.0 / kLimit) - 1.0, tail = {};
  _Pragma("GCC unroll 21") for (double term : kTerms) tail = tail * u + term;
  UNROLLED for (int i = 0; i < 6; ++i) tail *= tail;
  Doubles positive_part = __builtin_convertvector(max(x, Vec{}), Doubles);
  return __builtin_convertvector(positive_part - size * tail, Vec);
}

// The bits of x * sigmoid(y), for a y that is below -88 only where |x| is over 2.
//
// There the sigmoid is one subnormal number, which is very slow on Intel's processors. SigLIP has
// many such inputs, so those lanes multiply by a scaled copy of it, and then undo the scale.
INLINE Vec times_sigmoid(Vec x, Vec y) {
  constexpr float kScaledFloor = 0x1.07b71p-63f;  // sigmoid(-88) * 2**64
  Ints is_floor = y < -88.0f;
  Vec factor = select(is_floor, splat(kScaledFloor), sigmoid(select(is_floor, Vec{}, y)));
  return x * factor * select(is_floor, splat(0x1p-64f), splat(1));
}

// What a matmul does with its results before it writes them. The activations come last.
// Numbered as in cpu.py.
enum Epilogue : int64_t { kNoEpilogue, kSiluMul, kAdd, kGelu, kGeluTanh, kQuickGelu };

INLINE Vec activated(Vec x, Epilogue activation) {
  if (activation == kQuickGelu) return times_sigmoid(x, 1.702f * x);
  // (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 sqrt(2 / pi).
  if (activation == kGeluTanh) return times_sigmoid(x, 1.59576912f * fma(0.044715f * x * x, x, x));
  return gelu(x);
}

void activate_row(float* x, int64_t width, Epilogue activation) {
  for (int64_t i = 0; i < width; i += kLanes)
    store_up_to(x + i, width - i, activated(load_up_to(x + i, width - i), activation));
}

void activate(float* x, int64_t rows, int64_t width, Epilogue activation) {
  for_each_row(rows, width, [=](int64_t row) { activate_row(x + row * width, width, activation); });
}

}  // namespace
