#pragma once

#include <emulator.h>

#include <cstring>

namespace cub {

// Without scratch memory, it only says how much it needs. The last launch does all the work.
template <class Work>
cudaError_t twin(void* scratch, size_t& bytes, int count, int launches, cudaStream_t stream,
                 const Work& work) {
  const size_t needed = 511 + count / 2;
  if (scratch == nullptr) return bytes = needed, cudaSuccess;
  if (bytes < needed) return 1;  // cudaErrorInvalidValue
  memset(scratch, 0xa5, needed);
  const auto idle = +[](const void*) {};
  const auto body = +[](const void* closure) { (*static_cast<const Work*>(closure))(); };
  for (int left = launches; left > 0; --left) {
    emulator::submit({1, 1, 0, stream, left == 1 ? body : idle, &work, nullptr});
  }
  return cudaGetLastError();
}

}  // namespace cub
