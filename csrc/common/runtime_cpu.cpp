#include <cstdlib>
#include <new>

#include "common/runtime.h"

namespace gridkit::runtime {

const char* backend() {
#if defined(__AVX512F__)
  return "avx512";
#elif defined(__AVX2__)
  return "avx2";
#else
  return "portable";
#endif
}

int driver_version() { return 0; }

uintptr_t allocate(const Context&, size_t bytes) {
  void* address = std::malloc(bytes);
  if (address == nullptr && bytes > 0) throw std::bad_alloc();
  return reinterpret_cast<uintptr_t>(address);
}

void release(const Context&, uintptr_t address) { std::free(reinterpret_cast<void*>(address)); }

void upload(const Context&, uintptr_t to, uintptr_t from, size_t bytes) {
  if (bytes > 0) memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
}

void download(const Context& context, uintptr_t to, uintptr_t from, size_t bytes) {
  upload(context, to, from, bytes);
}

}  // namespace gridkit::runtime
