// Edits to the logits before sampling. interface.py defines them.
#pragma once

#include "simd.h"
#include "threads.h"

namespace {

enum { kInPrompt = 1, kIsStop = 2, kOneUse = 4 };

// The fields of interface.py's Penalties.
struct Penalties {
  const int32_t* token_states;
  const float* biases;
  const int64_t* state_indexes;
  const float *repetition, *frequency, *presence;
  const int32_t* bans_stops;
  const int64_t* drafts;
  int64_t depth;  // of `drafts`
};

void apply_penalties(float* logits, const Penalties* p, int64_t rows, int64_t width) {
  for_each_row(rows, width, [=](int64_t row) {
    float* values = logits + row * width;
    int64_t start = p->state_indexes[row] * width;
    int banned = p->bans_stops[row] ? kIsStop : 0;
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      Ints states = load_up_to<Ints>(p->token_states + start + i, left), counts = states / +kOneUse;
      for (int64_t level = 0; level < p->depth; ++level)  // a true lane is -1
        counts -= kLaneIds + uint32_t(i) == uint32_t(p->drafts[row * p->depth + level]);
      Ints seen = (counts > 0) | ((states & +kInPrompt) != 0);
      Vec v = load_up_to(values + i, left);
      Vec factors = select(seen, splat(p->repetition[row]), splat(1));
      v = select(v > 0, v / factors, v * factors);
      v -= __builtin_convertvector(counts, Vec) * p->frequency[row] +
           select(counts > 0, splat(p->presence[row]), splat(0));
      v += load_up_to(p->biases + start + i, left);
      store_up_to(values + i, left, select((states & banned) != 0, splat(-kInfinity), v));
    }
  });
}

void apply_bitmask(float* logits, const int64_t* rows, const uint32_t* bitmask, int64_t count,
                   int64_t words, int64_t width) {
  for_each_row(count, width, [=](int64_t mask) {
    float* values = logits + rows[mask] * width;
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      Bits allowed = (Bits{} + (bitmask[mask * words + i / 32] >> i % 32)) >> kLaneIds & 1;
      Vec v = load_up_to(values + i, left);
      store_up_to(values + i, left, select(allowed != 0, v, splat(-kInfinity)));
    }
  });
}

}  // namespace
