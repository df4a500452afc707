// Parallel loops on OpenMP's threads, and the memory that they work in.
#pragma once

#include <atomic>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#else
INLINE int omp_get_max_threads() { return 1; }
INLINE int omp_get_num_threads() { return 1; }
INLINE int omp_get_thread_num() { return 0; }
INLINE int omp_get_level() { return 0; }
#endif

namespace {

// Copies results with non-temporal stores, which bypass the caches. An ordinary store to a cache
// line that another core has read costs ten times as much when the cores are on different dies.
INLINE void stream_copy(const float* values, float* target, int64_t count) {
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

// Non-temporal stores are sure to be visible to other threads only after this fence.
INLINE void stream_fence() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Calls body(first, end) on chunks of [0, count), none longer than `chunk`. Each thread finishes
// its own range and then steals from the next few, because cores on a shared machine differ in
// speed. Each thread has its own copy of `body`, so a mutable one can cache things between chunks.
template <typename Body>
void parallel_for(int64_t count, int64_t chunk, Body body) {
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  constexpr int kMaxThreads = 256, kMaxVisits = 4;
  Range ranges[kMaxThreads];
  int threads = std::min(omp_get_max_threads(), kMaxThreads);
  for (int i = 0; i < threads; ++i) {
    ranges[i].next.store(count * i / threads, std::memory_order_relaxed);
    ranges[i].end = count * (i + 1) / threads;
  }
#pragma omp parallel num_threads(threads) firstprivate(body)
  {
    // Each look at a range is a cache miss. But if OpenMP gave fewer threads, some have no owner.
    int visits = omp_get_num_threads() == threads ? std::min(threads, kMaxVisits) : threads;
    for (int i = 0; i < visits; ++i) {
      Range& range = ranges[(omp_get_thread_num() + i) % threads];
      int64_t first;
      while (range.next < range.end && (first = range.next.fetch_add(chunk)) < range.end)
        body(first, std::min(first + chunk, range.end));
    }
    stream_fence();
  }
}

// Calls body(row) for each row. A small job stays on this thread, as waking others costs more.
// So does one that is called inside a parallel loop.
template <typename Body>
INLINE void for_each_row(int64_t rows, int64_t width, Body body) {
  auto piece = [=](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) body(row);
  };
  bool is_nested = omp_get_level() > 0;
  if (!is_nested && rows > 1 && rows * width >= 8192)
    return parallel_for(rows, ceil_div(16384, width), piece);
  piece(0, rows);
  if (!is_nested) stream_fence();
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

// body(row, values) computes one row in scratch memory, which is then streamed to `out`.
template <typename Body>
INLINE void stream_rows(float* out, int64_t rows, int64_t width, Body body) {
  for_each_row(rows, width, [=](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.floats(width);
    body(row, values);
    stream_copy(values, out + row * width, width);
  });
}

}  // namespace
