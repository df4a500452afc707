// The kernels, built with AVX2, FMA and F16C. Imported only where the processor has them.
#include "bindings.h"

PyMODINIT_FUNC PyInit__avx2() { return bind_kernels("_avx2").object(); }
