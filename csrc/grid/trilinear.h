// Trilinear weights, for gridding and splat. Beyond what lattice.h asks, these operators have:
//   value(point, channel)                       what the point spreads
//   store_value_gradient(point, channel, g)
//   store_point_gradient(point, g0, g1, g2)     from the gradient in cells, in memory order
#pragma once

#include "grid/lattice.h"

namespace gridkit {

template <class A>
GK_SHARED_FN A corner_share(A value, A f0, A f1, A f2, int i, int j, int k) {
  return value * (i ? f0 : 1 - f0) * (j ? f1 : 1 - f1) * (k ? f2 : 1 - f2);
}

template <class A>
struct Interpolated {
  A value, d0, d1, d2;
};

// corner(4i + 2j + k) is the value at vertex (i, j, k) of the cell.
template <class A, class Corner>
GK_SHARED_FN Interpolated<A> interpolate(const Corner& corner, A f0, A f1, A f2) {
  const auto mix = [](A low, A high, A f) { return low * (1 - f) + high * f; };
  const A c0 = corner(0), c1 = corner(1), c2 = corner(2), c3 = corner(3);
  const A c4 = corner(4), c5 = corner(5), c6 = corner(6), c7 = corner(7);
  const A e00 = mix(c0, c1, f2), e01 = mix(c2, c3, f2);
  const A e10 = mix(c4, c5, f2), e11 = mix(c6, c7, f2);
  const A low = mix(e00, e01, f1), high = mix(e10, e11, f1);
  return {mix(low, high, f0), high - low, mix(e01 - e00, e11 - e10, f0),
          mix(mix(c1 - c0, c3 - c2, f1), mix(c5 - c4, c7 - c6, f1), f0)};
}

}  // namespace gridkit
