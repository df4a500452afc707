// The kernels, built with NEON's int8 dot products. Imported only where the processor has them.
#include "bindings.h"

PyMODINIT_FUNC PyInit__neon() { return bind_kernels("_neon").object(); }
