// The kernels, built for any processor, and the detection of which other builds can run.
#include "bindings.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The builds that this processor runs, the best last.
static const char* instruction_sets() {
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
  bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512vnni");
  if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return has_avx512 ? "portable avx2 avx512" : "portable avx2";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return "portable neon";
#endif
  return "portable";
}

PyMODINIT_FUNC PyInit__portable() {
  Module module = bind_kernels("_portable");
  module.add("instruction_sets", PyUnicode_FromString(instruction_sets()));
  return module.object();
}
