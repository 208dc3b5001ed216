// Scattering points onto a grid on CUDA: with atomics, or in a fixed order (see kernels.h).
#pragma once

#include "common/device.h"
#include "grid/lattice.h"
#include "grid/spills.h"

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

// A hash table of what has been spilled from elements of the grid. It starts as zeros.
struct SpillTable {
  struct Slot {
    int64_t key;  // The element's index plus 1, or 0 while the slot is free.
    double sum;
  };

  Slot* slots;
  int64_t size;

  // Moves an element's sum so far to the table.
  __device__ void take(float* grid, int64_t element) const {
    const float sum = atomic_exchange(grid + element, 0);
    for (int64_t at = scramble(element) % size;; at = (at + 1) % size) {
      const int64_t held = atomic_compare_swap(&slots[at].key, 0, element + 1);
      if (held == 0 || held == element + 1) return atomic_add(&slots[at].sum, double(sum));
    }
  }

  __device__ void take(double*, int64_t) const {}
};

template <class A>
__global__ void put_back_kernel(SpillTable spills, A* grid) {
  for (int64_t at = first_item(); at < spills.size; at += item_step()) {
    const SpillTable::Slot slot = spills.slots[at];
    if (slot.key != 0) grid[slot.key - 1] = A(slot.sum + grid[slot.key - 1]);
  }
}

template <class Op>
SpillTable cleared_table(const Context& context, const Op& op, Out spills) {
  const SpillTable table{reinterpret_cast<SpillTable::Slot*>(spills.data<double>()),
                         spills.size() / 2};
  const int64_t elements = op.batch * op.channels * most_spilled_vertices(op);
  // In a full table, a search for a free slot would never end.
  require(std::is_same_v<typename Op::A, double> || table.size >= elements, "room for every spill");
  fill_bytes(context, table.slots, 0, table.size * sizeof(SpillTable::Slot));
  return table;
}

// A thread for each channel of each point.
template <class Op>
__global__ void atomic_scatter_kernel(Op op, SpillTable spills, typename Op::A* grid,
                                      int64_t* rejected) {
  for (int64_t item = first_item(); item < op.total() * op.channels; item += item_step()) {
    const int64_t point = item / op.channels, channel = item - point * op.channels;
    const auto site = op.locate(point);
    if (site.rejected && rejected != nullptr) atomic_min_index(rejected, point);
    if (!site.active) continue;
    const int64_t cloud = point / op.count, index = point - cloud * op.count;
    const bool is_spilling = index == spilling_point(index);
    for (int i = 0; i < op.width(); ++i) {
      for (int j = 0; j < op.width(); ++j) {
        for (int k = 0; k < op.width(); ++k) {
          const int v0 = site.v0 + i, v1 = site.v1 + j, v2 = site.v2 + k;
          if (!op.volume.contains(v0, v1, v2)) continue;
          const int64_t element = op.plane(cloud, channel) + op.volume.index(v0, v1, v2);
          atomic_add(grid + element, op.share(site, point, channel, i, j, k));
          if (is_spilling) spills.take(grid, element);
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
void scatter(const Context& context, const Op& op, In keys, In order, Out spills, Out grid,
             Out rejected = {}) {
  using A = typename Op::A;
  fill_bytes(context, rejected.address, 0xff, sizeof(int64_t));
  if (keys.given()) {
    launch_over(context, grid.size(), sorted_scatter_kernel<Op>, op, keys.data<int64_t>(),
                order.data<int64_t>(), grid.data<A>(), rejected.data<int64_t>());
  } else {
    const SpillTable table = cleared_table(context, op, spills);
    fill_bytes(context, grid.address, 0, grid.size() * sizeof(A));
    launch_over(context, op.total() * op.channels, atomic_scatter_kernel<Op>, op, table,
                grid.data<A>(), rejected.data<int64_t>());
    launch_over(context, table.size, put_back_kernel<A>, table, grid.data<A>());
  }
}

}  // namespace gridkit
