#pragma once

#include <sys/mman.h>

#include "common/array.h"

namespace gridkit {

// The data of an output that a CPU kernel is about to write for the first time. Faulting a large
// one in 4 KiB at a time costs more than the kernel does, so ask for huge pages, as NumPy does.
template <class T>
T* fresh(T* data, int64_t count) {
  constexpr uintptr_t kPage = 1 << 12, kWorthIt = 1 << 22;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t bytes = count * sizeof(T), skipped = -start % kPage;
  if (data != nullptr && bytes >= kWorthIt) {
    madvise(reinterpret_cast<void*>(start + skipped), (bytes - skipped) & -kPage, MADV_HUGEPAGE);
  }
  return data;
}

template <class T>
T* fresh(Out array) {
  return fresh(array.data<T>(), array.size());
}

}  // namespace gridkit
