#include "common/device.h"
// After the above, which defines for_each.
#include "grid/loss_kernels.h"
