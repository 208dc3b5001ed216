// Memory of a back end's own, for the self-test that runs before torch is installed.
#pragma once

#include "common/array.h"

namespace gridkit::runtime {

const char* backend();
// The newest CUDA that the driver supports, such as 12040, or 0.
int driver_version();
uintptr_t allocate(const Context& context, size_t bytes);
void release(const Context& context, uintptr_t address);
void upload(const Context& context, uintptr_t to, uintptr_t from, size_t bytes);
// Waits for the device first, and raises what its kernels left behind.
void download(const Context& context, uintptr_t to, uintptr_t from, size_t bytes);

}  // namespace gridkit::runtime
