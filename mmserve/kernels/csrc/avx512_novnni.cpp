// The kernels, built with AVX-512 but without VNNI, which Skylake lacks.
#include "bindings.h"

PyMODINIT_FUNC PyInit__avx512_novnni() { return bind_kernels("_avx512_novnni").object(); }
