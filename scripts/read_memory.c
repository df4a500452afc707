// Reads memory as fast as a CPU can, for the memory floor. One core keeps too few reads in flight
// on a single stream, so each thread follows several, and prefetches.
#include <stdint.h>

// A wider vector than the CPU has would be kept in memory.
typedef int64_t Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
typedef Vector Line[64 / sizeof(Vector)];

// The sum of the integers. `count` must be a multiple of `threads` times `streams`.
int64_t read_lines(const Line* lines, int64_t count, int64_t threads, int64_t streams) {
  int64_t total = 0, length = count / threads / streams;
#pragma omp parallel for reduction(+ : total)
  for (int64_t thread = 0; thread < threads; ++thread) {
    const Line* start = lines + thread * streams * length;
    Vector sum = {0};
    for (int64_t i = 0; i < length; ++i)
      for (int64_t stream = 0; stream < streams; ++stream) {
        const Line* line = start + stream * length + i;
        __builtin_prefetch(line + 16, 0, 2);
        for (unsigned part = 0; part < 64 / sizeof(Vector); ++part) sum += (*line)[part];
      }
    for (unsigned lane = 0; lane < sizeof(Vector) / 8; ++lane) total += sum[lane];
  }
  return total;
}
