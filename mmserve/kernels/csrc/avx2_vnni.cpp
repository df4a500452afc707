// The kernels, built with AVX2 and AVX-VNNI, for processors such as Alder Lake that lack AVX-512.
#include "bindings.h"

PyMODINIT_FUNC PyInit__avx2_vnni() { return bind_kernels("_avx2_vnni").object(); }
