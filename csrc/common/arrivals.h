// Lets the last of several blocks finish what all of them began, without another launch.
#pragma once

#include "common/device.h"

namespace gridkit {

constexpr int kMostArrivals = 255;

// All threads of `blocks` blocks call this. Those of the last block get true, and then see what the
// others wrote before. `answer` lies in shared memory.
//
// Clearing the counter first would take a launch. So a word is a count only if its upper 56 bits
// are a mark, and stands for 0 otherwise. The last block removes the mark, so it is never left in
// memory. It is a NaN in every float type, and no index.
__device__ __forceinline__ bool arrives_last(int64_t* counter, int blocks, bool& answer) {
  constexpr int64_t kMark = 0x7ffda5c37fdb9e00;
  __syncthreads();
  if (threadIdx.x == 0) {
    device_fence();
    for (int64_t seen = 0, expected = 1; seen != expected;) {
      expected = seen;
      const int before = (seen & ~int64_t(kMostArrivals)) == kMark ? int(seen - kMark) : 0;
      answer = before + 1 == blocks;
      seen = atomic_compare_swap(counter, expected, answer ? 0 : kMark + before + 1);
    }
    device_fence();
  }
  __syncthreads();
  return answer;
}

}  // namespace gridkit
