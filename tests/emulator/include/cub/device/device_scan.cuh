// The twin of CUB's running sum, which takes two launches.
#pragma once

#include <numeric>

#include "../twin.h"

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t InclusiveSum(void* scratch, size_t& bytes, const T* in, T* out, int count,
                                  cudaStream_t stream) {
    return twin(scratch, bytes, count, 2, stream, [&] { std::partial_sum(in, in + count, out); });
  }
};

}  // namespace cub
