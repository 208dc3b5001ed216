// Scattering points onto a grid on CUDA: with atomics, or in a fixed order (see kernels.h).
#pragma once

#include "common/device.h"
#include "grid/bricks.h"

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

// The points of a crowded brick add to a float64 patch of its own, and not to the grid. One kernel
// finds those bricks, the next scatters, and a third adds the patches to the grid. Each reads only
// what the one before has finished, so no order of the atomics can make a float32 sum longer.
// Bricks are numbered through all clouds.
struct Crowds {
  int64_t room = 0;           // For patches.
  int32_t* found = nullptr;   // The number of patches in use.
  int64_t* owners = nullptr;  // The brick of each.
  double* patches = nullptr;  // [room, vertices of a patch, channels]
  int32_t* tallies =
      nullptr;  // A brick's points. If it is crowded, kCrowd plus its patch's number.

  // Lays the arrays out in `scratch`, and clears them.
  template <class Op>
  Crowds(const Context& context, const Op& op, Out scratch) {
    if (!may_sum_long(op) || op.batch * op.channels == 0) return;
    const Bricks bricks(op);
    room = op.batch * smaller(op.count / kCrowd, bricks.all().size());
    const int64_t sums = room * bricks.patch().size() * op.channels;
    const int64_t words = 1 + room + sums + ceil_div(op.batch * bricks.all().size(), 2);
    require(scratch.size() >= words && room <= 1 << 30, "room for every crowd");
    double* first = scratch.data<double>();
    fill_bytes(context, first, 0, words * sizeof(double));
    found = reinterpret_cast<int32_t*>(first);
    owners = reinterpret_cast<int64_t*>(first + 1);
    patches = first + 1 + room;
    tallies = reinterpret_cast<int32_t*>(patches + sums);
  }

  template <class Op, class A>
  static __device__ int64_t brick_of(const Op& op, int64_t point, const Site<A>& site) {
    const Bricks bricks(op);
    return point / op.count * bricks.all().size() + bricks.of(site);
  }

  // A tally that has reached kCrowd never falls below it, so exactly one point makes the patch.
  __device__ void count(int64_t brick) const {
    const int32_t before = atomic_fetch_add(tallies + brick, 1);
    if (before >= kCrowd) {
      atomic_add(tallies + brick, -1);
    } else if (before == kCrowd - 1) {
      const int32_t patch = atomic_fetch_add(found, 1);
      owners[patch] = brick;
      atomic_add(tallies + brick, patch);
    }
  }

  // Null if the point's brick is not crowded.
  template <class Op, class A>
  __device__ double* patch_of(const Op& op, int64_t point, const Site<A>& site) const {
    if (room == 0) return nullptr;
    const int32_t patch = tallies[brick_of(op, point, site)] - kCrowd;
    return patch < 0 ? nullptr : patches + patch * Bricks(op).patch().size() * op.channels;
  }
};

template <class Op>
__global__ void find_crowds_kernel(Op op, Crowds crowds) {
  for (int64_t point = first_item(); point < op.total(); point += item_step()) {
    const auto site = op.locate(point);
    if (site.active) crowds.count(Crowds::brick_of(op, point, site));
  }
}

// A thread for each channel of each point.
template <class Op>
__global__ void atomic_scatter_kernel(Op op, Crowds crowds, typename Op::A* grid,
                                      int64_t* rejected) {
  for (int64_t item = first_item(); item < op.total() * op.channels; item += item_step()) {
    const int64_t point = item / op.channels, channel = item - point * op.channels;
    const auto site = op.locate(point);
    if (site.rejected && rejected != nullptr) atomic_min_index(rejected, point);
    if (!site.active) continue;
    auto* plane = grid + op.plane(point / op.count, channel);
    double* patch = crowds.patch_of(op, point, site);
    for (int i = 0; i < op.width(); ++i) {
      for (int j = 0; j < op.width(); ++j) {
        for (int k = 0; k < op.width(); ++k) {
          const int v0 = site.v0 + i, v1 = site.v1 + j, v2 = site.v2 + k;
          if (!op.volume.contains(v0, v1, v2)) continue;
          const auto share = op.share(site, point, channel, i, j, k);
          if (patch == nullptr) {
            atomic_add(plane + op.volume.index(v0, v1, v2), share);
          } else {
            const int64_t vertex = Bricks(op).in_patch(site, i, j, k);
            atomic_add(patch + vertex * op.channels + channel, double(share));
          }
        }
      }
    }
  }
}

// A thread for each element of each patch. At most 8 patches share a vertex.
template <class Op>
__global__ void add_patches_kernel(Op op, Crowds crowds, typename Op::A* grid) {
  const Bricks bricks(op);
  const int64_t vertices = bricks.patch().size(), of_a_cloud = bricks.all().size();
  const int64_t items = *crowds.found * vertices * op.channels;
  for (int64_t item = first_item(); item < items; item += item_step()) {
    const int64_t vertex = item / op.channels, brick = crowds.owners[vertex / vertices];
    const Vertex origin = bricks.origin(brick % of_a_cloud);
    const Vertex step = bricks.patch().vertex(vertex % vertices);
    const int v0 = origin.v0 + step.v0, v1 = origin.v1 + step.v1, v2 = origin.v2 + step.v2;
    if (!op.volume.contains(v0, v1, v2)) continue;
    auto* plane = grid + op.plane(brick / of_a_cloud, item % op.channels);
    atomic_add(plane + op.volume.index(v0, v1, v2), typename Op::A(crowds.patches[item]));
  }
}

template <class Op, class A>
void atomic_scatter(const Context& context, const Op& op, Out scratch, A* grid, int64_t* rejected) {
  const Crowds crowds(context, op, scratch);
  fill_bytes(context, grid, 0, op.plane(op.batch, 0) * sizeof(A));
  if (crowds.room > 0) launch_over(context, op.total(), find_crowds_kernel<Op>, op, crowds);
  launch_over(context, op.total() * op.channels, atomic_scatter_kernel<Op>, op, crowds, grid,
              rejected);
  launch_over(context, crowds.room * Bricks(op).patch().size() * op.channels,
              add_patches_kernel<Op>, op, crowds, grid);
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
    double sum = 0;  // A vertex may get millions of points.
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
    grid[item] = typename Op::A(sum);
  }
}

template <class Op>
void scatter(const Context& context, const Op& op, In keys, In order, Out crowds, Out grid,
             Out rejected = {}) {
  using A = typename Op::A;
  fill_bytes(context, rejected.address, 0xff, sizeof(int64_t));
  if (keys.given()) {
    launch_over(context, grid.size(), sorted_scatter_kernel<Op>, op, keys.data<int64_t>(),
                order.data<int64_t>(), grid.data<A>(), rejected.data<int64_t>());
  } else {
    atomic_scatter(context, op, crowds, grid.data<A>(), rejected.data<int64_t>());
  }
}

}  // namespace gridkit
