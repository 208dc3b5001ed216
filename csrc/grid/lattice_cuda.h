// Scattering points onto a grid on CUDA: with atomics, or in a fixed order (see kernels.h).
#pragma once

#include "common/device.h"
#include "grid/lattice.h"

namespace gridkit {

template <class Op>
__global__ void keys_kernel(Op op, int64_t* keys) {
  for (int64_t point = first_item(); point < op.total(); point += item_step()) {
    keys[point] = point_key(op, point);
  }
}

template <class Op>
void write_keys(const Context& context, const Op& op, Out keys) {
  launch_over(context, op.total(), keys_kernel<Op>, op, keys.data<int64_t>());
}

// A thread for each channel of each point.
template <class Op>
__global__ void atomic_scatter_kernel(Op op, typename Op::A* grid, int64_t* rejected) {
  for (int64_t item = first_item(); item < op.total() * op.channels; item += item_step()) {
    const int64_t point = item / op.channels, channel = item - point * op.channels;
    const auto site = op.locate(point);
    if (site.rejected && rejected != nullptr) atomic_min_index(rejected, point);
    if (!site.active) continue;
    auto* plane = grid + op.plane(point / op.count, channel);
    for (int i = 0; i < op.width(); ++i) {
      for (int j = 0; j < op.width(); ++j) {
        for (int k = 0; k < op.width(); ++k) {
          const int v0 = site.v0 + i, v1 = site.v1 + j, v2 = site.v2 + k;
          if (!op.volume.contains(v0, v1, v2)) continue;
          atomic_add(plane + op.volume.index(v0, v1, v2), op.share(site, point, channel, i, j, k));
        }
      }
    }
  }
}

__device__ __forceinline__ int64_t lower_bound(const int64_t* keys, int64_t low, int64_t high,
                                               int64_t key) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (keys[middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A thread for each channel of each vertex. Boxes that differ only along the fastest axis have
// consecutive keys, so one search finds all their points.
template <class Op>
__global__ void sorted_scatter_kernel(Op op, const int64_t* keys, const int64_t* order,
                                      typename Op::A* grid, int64_t* rejected) {
  if (rejected != nullptr) {
    for (int64_t point = first_item(); point < op.total(); point += item_step()) {
      if (op.locate(point).rejected) atomic_min_index(rejected, point);
    }
  }
  const Volume volume = op.volume;
  for (int64_t item = first_item(); item < op.plane(op.batch, 0); item += item_step()) {
    const int64_t row = item / volume.n2, slice = row / volume.n1, plane = slice / volume.n0;
    const int v2 = int(item - row * volume.n2), v1 = int(row - slice * volume.n1);
    const int v0 = int(slice - plane * volume.n0);
    const int64_t begin = plane / op.channels * op.count, end = begin + op.count;
    const int64_t channel = plane % op.channels;
    typename Op::A sum = 0;
    for (int i = 0; i < op.width(); ++i) {
      for (int j = 0; j < op.width(); ++j) {
        const int64_t last = box_key(volume, op.width(), v0 - i, v1 - j, v2);
        int64_t at = lower_bound(keys, begin, end, last - op.width() + 1);
        for (; at < end && keys[at] <= last; ++at) {
          const int64_t point = begin + order[at];
          sum += op.share(op.locate(point), point, channel, i, j, int(last - keys[at]));
        }
      }
    }
    grid[item] = sum;
  }
}

template <class Op>
void scatter(const Context& context, const Op& op, In keys, In order, Out grid, Out rejected = {}) {
  using A = typename Op::A;
  fill_bytes(context, rejected.address, 0xff, sizeof(int64_t));
  if (keys.given()) {
    launch_over(context, grid.size(), sorted_scatter_kernel<Op>, op, keys.data<int64_t>(),
                order.data<int64_t>(), grid.data<A>(), rejected.data<int64_t>());
  } else {
    fill_bytes(context, grid.address, 0, grid.size() * sizeof(A));
    launch_over(context, op.total() * op.channels, atomic_scatter_kernel<Op>, op, grid.data<A>(),
                rejected.data<int64_t>());
  }
}

}  // namespace gridkit
