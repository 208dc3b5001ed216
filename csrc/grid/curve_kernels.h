// The keys by which CUDA's nearest-point search sorts, for a back end that has defined for_each.
#pragma once

#include "grid/kernels.h"

namespace gridkit {

// Interleaves the bits of a point's position in the cube around its cloud: the Morton curve.
template <class A>
struct CurveKeys {
  static constexpr int kBits = 21;

  int64_t count;
  const A *points, *lows, *highs;
  int64_t* keys;

  GK_SHARED_FN void operator()(int64_t point) const {
    constexpr A kLast = (1 << kBits) - 1;
    const A *low = lows + point / count * 3, *high = highs + point / count * 3;
    const A side = larger(larger(high[0] - low[0], high[1] - low[1]), high[2] - low[2]);
    int64_t key = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const A fraction = (points[3 * point + axis] - low[axis]) / side;
      const int cell = within<A>(fraction, 0, 1) ? int(fraction * kLast) : 0;
      for (int bit = 0; bit < kBits; ++bit) key |= int64_t(cell >> bit & 1) << (3 * bit + axis);
    }
    keys[point] = key;
  }
};

void curve_keys(const Context& context, In points, In low, In high, Out keys) {
  require(points.has_shape({kAny, kAny, 3}), "points [B, N, 3]");
  with_wide_type(points, [&](auto zero) {
    using A = decltype(zero);
    for_each(context, keys.size(),
             CurveKeys<A>{points.shape[1], points.data<A>(), low.data<A>(), high.data<A>(),
                          keys.data<int64_t>()});
  });
}

}  // namespace gridkit
