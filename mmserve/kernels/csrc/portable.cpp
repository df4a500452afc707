// The kernels, built for any processor, and the detection of which other builds can run.
#include "bindings.h"
// Python's header has to come first.
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The builds that this processor runs, the best last.
static std::string instruction_sets() {
  std::string sets = "portable";
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
  if (!(has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets += " avx2";
  constexpr unsigned kAvxVnni = 1 << 4;  // older compilers have no name for it
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & kAvxVnni) sets += " avx2-vnni";
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    sets += __builtin_cpu_supports("avx512vnni") ? " avx512-novnni avx512" : " avx512-novnni";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets += " neon";
#endif
  return sets;
}

PyMODINIT_FUNC PyInit__portable() {
  Module module = bind_kernels("_portable");
  module.add("instruction_sets", PyUnicode_FromString(instruction_sets().c_str()));
  return module.object();
}
