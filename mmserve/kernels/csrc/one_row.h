// A linear layer on one row, which only waits for its weights to come from memory.
//
// A core reads fastest when it follows many long streams. So the panels are cut into 16 equal runs,
// and a task multiplies one panel of each. The sums are those of matmul.h, so the bits are too.
#pragma once

#include "matmul.h"

namespace {

constexpr int kStreams = 16;
constexpr int64_t kPrefetchBytes = 512;

// Only AVX-512 has the registers for so many sums.
template <typename Weights>
constexpr bool kHasOneRowKernel = false;
template <typename Storage>
constexpr bool kHasOneRowKernel<Matrix<Storage>> = kIsInteger<Storage> && kLanes == 16;

// True if the threads would be idle for at most a ninth of the time.
INLINE bool shares_out_evenly(int64_t panels) {
  return round_up(panels, kStreams * omp_get_max_threads()) * 8 <= panels * 9;
}

// totals[s] = the quantised row @ the panel at lines[s], without the columns' scales.
template <typename Storage>
NOINLINE void multiply_streams(Rows<const float> input, const Storage* const* lines,
                               int64_t blocks, Vec* totals) {
  using Layout = Block<Storage>;
  std::fill_n(totals, kStreams, Vec{});
  for (int64_t block = 0, offset = 0; block < blocks; ++block) {
    Ints sums[kStreams];
    UNROLLED for (int s = 0; s < kStreams; ++s) sums[s] = first_sum<Storage>(input[block]);
#pragma GCC unroll 1
    for (int k = 0; k < Layout::kLines; ++k, offset += kPanelWidth) {
      Ints x = Ints{} + load<int32_t>(input[block] + k), line;
      UNROLLED for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(lines[s] + offset + kPrefetchBytes / sizeof(Storage), 0, 3);
        Storage::read(lines[s] + offset, &line);
        sums[s] = Storage::multiply_add(x, line, sums[s]);
      }
    }
    Vec scale = splat(input[block][Layout::kScale]);
    UNROLLED for (int s = 0; s < kStreams; ++s)
      totals[s] = fma(__builtin_convertvector(sums[s], Vec), scale, totals[s]);
  }
}

template <typename Storage>
void linear_one_row(const float* x, Matrix<Storage> matrix, float* out, int64_t out_width,
                    Epilogue epilogue) {
  // With a gate, half of the streams read the gate's panels and half the up projection's.
  int parts = epilogue == kSiluMul ? 2 : 1, runs = kStreams / parts;
  int64_t panels = matrix.panels / parts, run_length = ceil_div(panels, runs);
  Rows<const float> input = matrix.prepare({x, matrix.depth}, 1);
  parallel_for(run_length, 1, [=](int64_t task, int64_t) {
    const Storage* lines[kStreams];
    Vec scales[kStreams], bias[kStreams], totals[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      // A run that has ended repeats the last panel.
      int64_t panel = s / runs * panels + std::min(s % runs * run_length + task, panels - 1);
      lines[s] = matrix.lines + panel * matrix.panel_size();
      scales[s] = load(matrix.scales + panel * kPanelWidth);
      bias[s] = matrix.bias ? load(matrix.bias + panel * kPanelWidth) : Vec{};
    }
    multiply_streams(input, lines, matrix.blocks(), totals);
    alignas(64) float results[kStreams][kPanelWidth];
    for (int s = 0; s < kStreams; ++s) store(results[s], fma(totals[s], scales[s], bias[s]));
    for (int64_t run = 0, panel = task; run < runs && panel < panels; ++run, panel += run_length) {
      int64_t column = panel * kPanelWidth;
      write_results(results[run], results[kStreams - runs + run], out + column,
                    std::min<int64_t>(kPanelWidth, out_width - column), epilogue);
    }
  });
}

}  // namespace
