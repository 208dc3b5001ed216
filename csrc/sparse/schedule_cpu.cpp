#include "common/parallel.h"
// After the above, which defines for_each.
#include "sparse/schedule_kernels.h"
