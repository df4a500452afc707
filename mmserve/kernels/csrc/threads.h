// Sharing work among OpenMP's threads.
#pragma once

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

// This thread's part of `count` things, inside a parallel region: the first, and the end.
INLINE std::pair<int64_t, int64_t> share_of(int64_t count) {
#ifdef _OPENMP
  int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
  return {count * thread / threads, count * (thread + 1) / threads};
#else
  return {0, count};
#endif
}

// Waking the other threads costs more than a small job does.
template <typename Body>
INLINE void for_each_row(int64_t rows, int64_t width, Body body) {
  if (rows == 1 || rows * width < 16384) {
    for (int64_t row = 0; row < rows; ++row) body(row);
    return;
  }
#pragma omp parallel for schedule(static)
  for (int64_t row = 0; row < rows; ++row) body(row);
}

// A thread's working memory, kept between calls. It starts on a cache line.
class Scratch {
 public:
  float* floats(size_t count) {
    if (memory_.size() < count + 16) memory_.resize(count + count / 4 + 16);
    return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.data()), 64));
  }

 private:
  std::vector<float> memory_;
};

}  // namespace
