#include "common/device.h"
#include "common/runtime.h"

namespace gridkit::runtime {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

const char* backend() { return kDeviceBackend; }

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

uintptr_t allocate(const Context& context, size_t bytes) {
  select_device(context);
  void* address = nullptr;
  check(cudaMalloc(&address, bytes), "allocating memory");
  return reinterpret_cast<uintptr_t>(address);
}

// Unchecked: after a failed kernel this fails too, and would hide the first error.
void release(const Context&, uintptr_t address) { cudaFree(pointer(address)); }

void upload(const Context& context, uintptr_t to, uintptr_t from, size_t bytes) {
  select_device(context);
  check(cudaMemcpy(pointer(to), pointer(from), bytes, cudaMemcpyHostToDevice), "copying in");
}

void download(const Context& context, uintptr_t to, uintptr_t from, size_t bytes) {
  select_device(context);
  check(cudaDeviceSynchronize(), "running the kernel");
  check(cudaMemcpy(pointer(to), pointer(from), bytes, cudaMemcpyDeviceToHost), "copying out");
}

}  // namespace gridkit::runtime
