// The kernels, built with AVX-512 and its VNNI. Imported only where the processor has them.
#include "bindings.h"

PyMODINIT_FUNC PyInit__avx512() { return bind_kernels("_avx512").object(); }
