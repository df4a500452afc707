// The gated delta rule on one strip of a head's state.
//
// A state's columns are independent, so it is stored in strips of 16 columns, each [key_dim][16].
// A strip stays in the first-level cache while the tokens pass. Vector lanes run across the
// columns, and the even and odd rows are summed apart, so no bit follows the vector's width.
#pragma once

#include "storage.h"

namespace {

constexpr int kStripWidth = kPanelWidth;

// Subnormal numbers are a hundred times slower on some processors, and the modes that flush them
// round differently on x86 and ARM. So a state decays towards this number instead of zero, and
// smaller factors are dropped. It is far below what the epsilon of the output's norm lets through.
constexpr float kNegligible = 0x1p-80f;

INLINE Vec drop_negligible(Vec v) { return select(abs(v) < kNegligible, splat(0), v); }

// Accumulates weights @ strip. The two sums hide the latency of a multiply-add.
struct ColumnSums {
  Vec halves[2][kLineVectors] = {};

  INLINE void add(int parity, float weight, const Vec* row) {
    UNROLLED for (int v = 0; v < kLineVectors; ++v)
      halves[parity][v] = fma(splat(weight), row[v], halves[parity][v]);
  }
  INLINE void store_total(float* out) const {
    UNROLLED for (int v = 0; v < kLineVectors; ++v)
      store(out + v * kLanes, halves[0][v] + halves[1][v]);
  }
};

// recalled = k @ strip. Both passes over a strip also prefetch half a strip, from `upcoming` on.
NOINLINE void recall(const float* strip, const float* k, int64_t key_dim, float* recalled,
                     const float* upcoming) {
  ColumnSums sums;
  for (int64_t i = 0; i < key_dim; i += 2) {
    __builtin_prefetch(upcoming + i * (kStripWidth / 2), 0, 2);
    UNROLLED for (int parity = 0; parity < 2; ++parity) {
      Vec row[kLineVectors];
      UNROLLED for (int v = 0; v < kLineVectors; ++v)
        row[v] = load(strip + (i + parity) * kStripWidth + v * kLanes);
      sums.add(parity, k[i + parity], row);
    }
  }
  sums.store_total(recalled);
}

// What one token brings to a strip.
struct StripInputs {
  const float *q, *k, *next_k;
  float decay, beta;
};

// Updates `source` into `target`, which may be the same strip, and replaces `values` with
// q @ target. `recalled` comes in as k @ source, and goes out with the bits that `recall` gives for
// next_k @ target. So a run of tokens needs only one pass for each.
NOINLINE void advance(const float* source, float* target, const StripInputs& token, int64_t key_dim,
                      float* values, float* recalled, const float* upcoming) {
  const float *q = token.q, *k = token.k, *next_k = token.next_k;
  Vec decay = splat(token.decay), delta[kLineVectors];
  UNROLLED for (int v = 0; v < kLineVectors; ++v) {
    Vec error = fma(-decay, load(recalled + v * kLanes), load(values + v * kLanes));
    delta[v] = drop_negligible(error * token.beta);
  }
  ColumnSums outputs, next_recalled;
  for (int64_t i = 0; i < key_dim; i += 2) {
    __builtin_prefetch(upcoming + i * (kStripWidth / 2), 0, 2);
    UNROLLED for (int parity = 0; parity < 2; ++parity) {
      Vec row[kLineVectors];
      UNROLLED for (int v = 0; v < kLineVectors; ++v) {
        int64_t at = (i + parity) * kStripWidth + v * kLanes;
        Vec decayed = fma(decay, load(source + at), splat(kNegligible));
        store(target + at, row[v] = fma(splat(k[i + parity]), delta[v], decayed));
      }
      outputs.add(parity, q[i + parity], row);
      next_recalled.add(parity, next_k[i + parity], row);
    }
  }
  outputs.store_total(values);
  next_recalled.store_total(recalled);
}

}  // namespace
