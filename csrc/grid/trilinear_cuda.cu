#include "grid/trilinear_cuda.h"
// After the above, which defines scatter and gather.
#include "grid/trilinear_kernels.h"
