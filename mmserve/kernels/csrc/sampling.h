// Reductions over the vocabulary. interface.py defines the noise and the filters.
#pragma once

#include "simd.h"
#include "threads.h"

namespace {

// The noise lies between -2.82 and 16.64, so a score this far below the best can never win.
constexpr float kNoiseRange = 19.5f;

INLINE uint64_t noise_key(int64_t rng_key, int32_t output_index) {
  uint64_t z = rng_key + output_index * uint64_t{0x9E3779B97F4A7C15};
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

struct Noise {
  const float* temperatures;
  const int64_t* rng_keys;
  const int32_t* output_indexes;

  uint64_t key(int64_t row) const { return noise_key(rng_keys[row], output_indexes[row]); }
};

INLINE Bits fmix32(Bits h) {
  h = (h ^ h >> 16) * 0x85EBCA6Bu;
  h = (h ^ h >> 13) * 0xC2B2AE35u;
  return h ^ h >> 16;
}

INLINE Vec gumbel(uint64_t key, Bits token_ids) {
  Bits h = fmix32(fmix32(token_ids ^ uint32_t(key)) + uint32_t(key >> 32));
  Vec uniform = (__builtin_convertvector(bit_cast<Ints>(h >> 9), Vec) + 0.5f) * 0x1p-23f;
  return -log(-log(uniform));
}

// The sum of exp(x - peak) over every x that is at least `floor`.
INLINE float total_weight(const float* row, int64_t width, float peak, float floor) {
  RowSum sum;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load_up_to(row + i, width - i, -kInfinity);
    sum.add(select(v >= floor, exp(v - peak), splat(0)));
  }
  return sum.total();
}

// The best k columns, best first, ties to the lowest.
void top_k_row(const float* row, int64_t width, int64_t k, int64_t* best) {
  auto value = [=](int64_t i) { return row[i] == row[i] ? row[i] : -kInfinity; };
  auto before = [=](int64_t a, int64_t b) {
    return value(a) > value(b) || (value(a) == value(b) && a < b);
  };
  for (int64_t i = 0; i < k; ++i) best[i] = i;
  std::make_heap(best, best + k, before);
  for (int64_t i = k; i < width; i += kLanes) {
    if (!any(load_up_to(row + i, width - i, -kInfinity) > value(best[0]))) continue;
    for (int64_t j = i; j < std::min(width, i + kLanes); ++j) {
      if (!before(j, best[0])) continue;
      std::pop_heap(best, best + k, before);
      best[k - 1] = j;
      std::push_heap(best, best + k, before);
    }
  }
  std::sort_heap(best, best + k, before);
}

// The lowest score that top-p keeps, among those that are at least `floor`.
float top_p_floor(const float* scores, int64_t width, float peak, float floor, float top_p) {
  double total = total_weight(scores, width, peak, floor), reached = 0;
  // All tokens below this one together weigh less than what top-p drops, so they need no sorting.
  float dropped_each = (1 - top_p) * total / width;
  float negligible = std::max(floor, peak + std::log(dropped_each));
  std::vector<float> heap;
  for (int64_t i = 0; i < width; ++i)
    if (scores[i] >= negligible) heap.push_back(scores[i]);
  std::make_heap(heap.begin(), heap.end());
  for (auto end = heap.end(); end != heap.begin(); --end) {
    reached += exp(splat(heap[0] - peak))[0];
    if (reached >= top_p * total) return heap[0];
    std::pop_heap(heap.begin(), end);
  }
  return negligible;
}

int64_t sample_row(const float* logits, int64_t width, float temperature, uint64_t key,
                   int64_t top_k, float top_p, float min_p) {
  int64_t winner = 0;
  if (temperature == 0) return top_k_row(logits, width, 1, &winner), winner;
  thread_local Scratch scratch;
  float* scores = scratch.floats(width);
  for (int64_t i = 0; i < width; i += kLanes)
    store_up_to(scores + i, width - i, load_up_to(logits + i, width - i) / temperature);

  float peak = row_max(scores, width), floor = -kInfinity;
  if (top_k > 0 && top_k < width) {
    std::vector<int64_t> best(top_k);
    top_k_row(scores, width, top_k, best.data());
    floor = scores[best.back()];
  }
  if (top_p < 1) floor = top_p_floor(scores, width, peak, floor, top_p);
  floor = std::max({floor, peak + std::log(min_p), peak - kNoiseRange});

  float winning = -kInfinity;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load_up_to(scores + i, width - i, -kInfinity);
    if (!any(v >= floor)) continue;
    v = select(v >= floor, v + gumbel(key, kLaneIds + uint32_t(i)), splat(-kInfinity));
    if (!any(v > winning)) continue;
    for (int lane = 0; lane < kLanes; ++lane)
      if (v[lane] > winning) winning = v[lane], winner = i + lane;
  }
  return winner;
}

void sample(const float* logits, Noise noise, const int32_t* top_k, const float* top_p,
            const float* min_p, int64_t* out, int64_t rows, int64_t width) {
  for_each_row(rows, width, [=](int64_t row) {
    out[row] = sample_row(logits + row * width, width, noise.temperatures[row], noise.key(row),
                          top_k[row], top_p[row], min_p[row]);
  });
}

void perturb_row(const float* logits, float temperature, uint64_t key, const int32_t* token_ids,
                 float* out, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load_up_to(logits + i, width - i);
    if (temperature != 0)
      v = v / temperature + gumbel(key, load_up_to<Bits>(token_ids + i, width - i));
    store_up_to(out + i, width - i, v);
  }
}

void perturb(const float* logits, Noise noise, const int32_t* token_ids, float* out, int64_t rows,
             int64_t width) {
  for_each_row(rows, width, [=](int64_t row) {
    perturb_row(logits + row * width, noise.temperatures[row], noise.key(row), token_ids,
                out + row * width, width);
  });
}

float log_sum_exp_row(const float* row, int64_t width) {
  float peak = row_max(row, width);
  return peak + std::log(total_weight(row, width, peak, -kInfinity));
}

void log_sum_exp(const float* logits, float* out, int64_t rows, int64_t width) {
  for_each_row(rows, width,
               [=](int64_t row) { out[row] = log_sum_exp_row(logits + row * width, width); });
}

// False if the row has a NaN or +inf, or is all -inf.
bool has_finite_max(const float* row, int64_t width) {
  Vec best = splat(-kInfinity);
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load_up_to(row + i, width - i, -kInfinity);
    best = max(best, select(v == v, v, splat(kInfinity)));
  }
  return std::isfinite(max_lane(best));
}

void top_k(const float* logits, int64_t* out, int64_t rows, int64_t width, int64_t k) {
  for_each_row(rows, width,
               [=](int64_t row) { top_k_row(logits + row * width, width, k, out + row * k); });
}

}  // namespace
