// The kernels, built with NEON's products of bytes. Imported only where the processor has them.
#include "bindings.h"

PyMODINIT_FUNC PyInit__neon() { return bind_kernels("_neon").object(); }
