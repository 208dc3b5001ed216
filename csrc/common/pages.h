#pragma once

#include <sys/mman.h>

#include "common/array.h"

namespace gridkit {

// The data of an output that a CPU kernel is about to write for the first time. Faulting a large
// one in 4 KiB at a time costs more than the kernel does, so ask for huge pages, as NumPy does.
template <class T>
T* fresh(Out array) {
  constexpr uintptr_t kPage = 1 << 12, kWorthIt = 1 << 22;
  const uintptr_t start = reinterpret_cast<uintptr_t>(array.address);
  const uintptr_t bytes = array.size() * sizeof(T), skipped = -start % kPage;
  if (bytes >= kWorthIt) {
    madvise(reinterpret_cast<void*>(start + skipped), (bytes - skipped) & -kPage, MADV_HUGEPAGE);
  }
  return array.data<T>();
}

}  // namespace gridkit
