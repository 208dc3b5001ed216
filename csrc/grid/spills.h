// Keeps the float32 sums of a scatter short: see "Long sums" in docs/kernels.md.
#pragma once

#include "common/scalar.h"

namespace gridkit {

// One point of each run of this many spills. gridkit/grid/_common.py has the same number.
constexpr int kSpillRun = 1024;

// The point that spills in the run of a cloud's point `index`, or -1 in the first run. Its place
// is scrambled, or a cloud that repeats with the run's length would always spill the same cell.
GK_SHARED_FN int64_t spilling_point(int64_t index) {
  const int64_t run = index / kSpillRun;
  return run == 0 ? -1 : run * kSpillRun + int64_t(scramble(run) % kSpillRun);
}

// How many vertices of one cloud's grid can be spilled.
template <class Op>
int64_t most_spilled_vertices(const Op& op) {
  const int64_t spilling = larger<int64_t>(0, op.count - 1) / kSpillRun;
  return smaller(spilling * op.width() * op.width() * op.width(), op.volume.size());
}

}  // namespace gridkit
