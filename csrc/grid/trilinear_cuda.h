// The gradients of a trilinear scatter on CUDA. Weights are recomputed, never stored.
#pragma once

#include "grid/lattice_cuda.h"
#include "grid/trilinear.h"

namespace gridkit {

// 2^lane_bits neighbouring lanes share a point and divide its channels.
template <class Op, class T>
__global__ void gather_kernel(Op op, const T* grad_grid, int lane_bits) {
  using A = typename Op::A;
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  // Whole warps stay in the loop, because of the shuffles.
  const int64_t items = ceil_div(op.total() << lane_bits, kWarpSize) * kWarpSize;
  for (int64_t item = first_item(); item < items; item += item_step()) {
    const int64_t point = item >> lane_bits;
    A g0 = 0, g1 = 0, g2 = 0;
    if (point < op.total()) {
      const Site<A> site = op.locate(point);
      for (int64_t channel = lane; channel < op.channels; channel += lanes) {
        const T* plane = grad_grid + op.plane(point / op.count, channel);
        const auto corner = [&](int c) -> A {
          const int v0 = site.v0 + (c >> 2), v1 = site.v1 + (c >> 1 & 1), v2 = site.v2 + (c & 1);
          const bool present = site.active && op.volume.contains(v0, v1, v2);
          return present ? widen(plane[op.volume.index(v0, v1, v2)]) : 0;
        };
        const Interpolated<A> at = interpolate(corner, site.f0, site.f1, site.f2);
        const A value = site.active ? op.value(point, channel) : 0;
        op.store_value_gradient(point, channel, at.value);
        g0 += value * at.d0, g1 += value * at.d1, g2 += value * at.d2;
      }
    }
    for (int step = 1; step < lanes; step *= 2) {
      g0 += shuffle_xor(g0, step), g1 += shuffle_xor(g1, step), g2 += shuffle_xor(g2, step);
    }
    if (point < op.total() && lane == 0) op.store_point_gradient(point, g0, g1, g2);
  }
}

template <class Op, class T>
void gather(const Context& context, const Op& op, const T* grad_grid) {
  int lane_bits = 0;
  while ((2 << lane_bits) <= smaller<int64_t>(op.channels, kWarpSize)) ++lane_bits;
  launch_over(context, op.total() << lane_bits, gather_kernel<Op, T>, op, grad_grid, lane_bits);
}

}  // namespace gridkit
