// Sharing work among OpenMP's threads.
#pragma once

#include <atomic>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#else
INLINE int omp_get_max_threads() { return 1; }
INLINE int omp_get_thread_num() { return 0; }
#endif

namespace {

// Copies results to where other threads will read them, past the caches. Overwriting a line that
// another core has read costs ten times as much where the cores are on different dies.
INLINE void publish(const float* values, float* target, int64_t count) {
  int64_t i = 0;
#ifdef __AVX2__
  if (reinterpret_cast<intptr_t>(target) % 64 == 0)
    for (; i < count / 16 * 16; i += kLanes) {
#ifdef __AVX512F__
      _mm512_stream_ps(target + i, load(values + i));
#else
      _mm256_stream_ps(target + i, load(values + i));
#endif
    }
#endif
  if (i < count) std::copy(values + i, values + count, target + i);
}

// Other threads may see published values only after this.
INLINE void finish_publishing() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Calls body(first, end) on pieces of 0:count, none longer than `step`. Each thread works through
// a run of its own, and then helps with the others': cores that are shared differ in speed. Each
// has its own copy of the body.
template <typename Body>
void share(int64_t count, int64_t step, Body body) {
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  constexpr int kMostThreads = 256;
  Run runs[kMostThreads];
  int threads = std::min(omp_get_max_threads(), kMostThreads);
  for (int i = 0; i < threads; ++i) {
    runs[i].next.store(count * i / threads, std::memory_order_relaxed);
    runs[i].end = count * (i + 1) / threads;
  }
#pragma omp parallel num_threads(threads) firstprivate(body)
  {
    for (int i = 0; i < threads; ++i) {
      Run& run = runs[(omp_get_thread_num() + i) % threads];
      for (int64_t first; run.next < run.end && (first = run.next.fetch_add(step)) < run.end;)
        body(first, std::min(first + step, run.end));
    }
    finish_publishing();
  }
}

// Waking the other threads costs more than a small job does.
template <typename Body>
INLINE void for_each_row(int64_t rows, int64_t width, Body body) {
  auto piece = [=](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) body(row);
  };
  if (rows > 1 && rows * width >= 8192) return share(rows, ceil_div(16384, width), piece);
  piece(0, rows);
  finish_publishing();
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

// body(row, values) makes one row of `out`.
template <typename Body>
INLINE void publish_rows(float* out, int64_t rows, int64_t width, Body body) {
  for_each_row(rows, width, [=](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.floats(width);
    body(row, values);
    publish(values, out + row * width, width);
  });
}

}  // namespace
