// Trilinear scatter and gather on the CPU. Points are taken in chunks: the arithmetic runs in
// vector loops over a chunk, and only the accesses to the grid go point by point.
#pragma once

#include <algorithm>
#include <vector>

#include "grid/lattice_cpu.h"
#include "grid/trilinear.h"

namespace gridkit {

constexpr int kChunk = 256;
// Two values a point, and a cache line more so that rows do not compete for one cache set.
constexpr int kRowLength = 2 * kChunk + 16;

template <class A>
struct LocatedChunk {
  static constexpr uint32_t kAllCorners = 0xff, kRejected = 0x100;

  int size;
  int64_t offset[8];                  // From a cell's first vertex to each of its corners.
  alignas(64) int64_t first[kChunk];  // The first vertex, which may lie outside the volume.
  uint32_t flags[kChunk];             // A bit for each corner that exists, and kRejected.
  A f0[kChunk], f1[kChunk], f2[kChunk];

  // Only vertices in [low, high) on axis 0 count as existing. Calls also(p, site) for each point.
  template <class Op, class Also>
  LocatedChunk(const Op op, int64_t begin, int64_t end, int low, int high, const Also& also)
      : size(int(smaller<int64_t>(kChunk, end - begin))) {
    for (int c = 0; c < 8; ++c) offset[c] = op.volume.index(c >> 2, c >> 1 & 1, c & 1);
    const auto corners = [](int vertex, int side, uint32_t lower) {
      return (unsigned(vertex) < unsigned(side) ? lower : 0) |
             (unsigned(vertex + 1) < unsigned(side) ? kAllCorners ^ lower : 0);
    };
    const int count = size;
    GK_INDEPENDENT
    for (int p = 0; p < count; ++p) {
      const Site<A> site = op.locate(begin + p);
      const uint32_t present = corners(site.v0 - low, high - low, 0x0f) &
                               corners(site.v1, op.volume.n1, 0x33) &
                               corners(site.v2, op.volume.n2, 0x55);
      flags[p] = (present & -uint32_t(site.active)) | uint32_t(site.rejected) * kRejected;
      first[p] = op.volume.index(site.v0, site.v1, site.v2);
      f0[p] = site.f0, f1[p] = site.f1, f2[p] = site.f2;
      also(p, site);
    }
  }

  // Calls pair(p, row, at) for the four rows of a whole cell, whose two corners are neighbours in
  // memory, and single(p, corner, at) for each corner of another cell, with null if it is missing.
  template <class T, class Pair, class Single>
  GK_SHARED_FN void visit(T* plane, const Pair& pair, const Single& single) const {
    const int64_t row = offset[2], slice = offset[4];
    const int count = size;
    for (int p = 0; p < count; ++p) {
      if (__builtin_expect(flags[p] == kAllCorners, true)) {
        T* cell = plane + first[p];
        pair(p, 0, cell), pair(p, 1, cell + row);
        pair(p, 2, cell + slice), pair(p, 3, cell + slice + row);
      } else {
        for (int c = 0; c < 8; ++c) {
          single(p, c, flags[p] >> c & 1 ? plane + (first[p] + offset[c]) : nullptr);
        }
      }
    }
  }

  // The first rejected point of the chunk, or its size.
  int first_rejected() const {
    uint32_t any = 0;
    for (int p = 0; p < size; ++p) any |= flags[p];
    return any & kRejected ? int(std::find(flags, flags + size, kRejected) - flags) : size;
  }
};

template <class Op, class A>
void spread_chunk(const Op op, const LocatedChunk<A>& chunk, int64_t begin, int64_t channel,
                  A* plane) {
  typedef A Pair __attribute__((vector_size(2 * sizeof(A)), aligned(sizeof(A)), may_alias));
  alignas(64) A shares[4][kRowLength];
  const int count = chunk.size;
  GK_INDEPENDENT
  for (int p = 0; p < count; ++p) {
    const A value = op.value(begin + p, channel);
    for (int c = 0; c < 8; ++c) {
      shares[c >> 1][2 * p + (c & 1)] =
          corner_share(value, chunk.f0[p], chunk.f1[p], chunk.f2[p], c >> 2, c >> 1 & 1, c & 1);
    }
  }
  chunk.visit(
      plane,
      [&](int p, int row, A* at) {
        *reinterpret_cast<Pair*>(at) += *reinterpret_cast<Pair*>(shares[row] + 2 * p);
      },
      [&](int p, int c, A* at) {
        if (at != nullptr) *at += shares[c >> 1][2 * p + (c & 1)];
      });
}

// A task owns a slab of a few channels of one cloud's grid and adds that cloud's points in order,
// so the bits do not depend on the number of threads, and no sorted keys are needed.
template <class Op>
void scatter(const Context& context, const Op& op, In, In, Out, Out grid, Out first_rejected = {}) {
  using A = typename Op::A;
  constexpr int64_t kChannelsPerTask = 4;
  if (first_rejected.given()) *first_rejected.data<int64_t>() = -1;
  if (grid.size() == 0) return;
  A* const out = fresh<A>(grid);
  const Volume volume = op.volume;
  const int threads = threads_for(context, op.total() * op.channels * 8 + grid.size() / 8);
  const int64_t groups = ceil_div(op.channels, kChannelsPerTask);
  const int64_t slabs = smaller<int64_t>(volume.n0, ceil_div(threads, op.batch * groups));
  std::vector<int64_t> rejected(op.batch, -1);

  parallel_tasks(threads, op.batch * groups * slabs, [&](int64_t task) {
    const int64_t slab = task % slabs, group = task / slabs % groups, item = task / slabs / groups;
    const int low = int(volume.n0 * slab / slabs), high = int(volume.n0 * (slab + 1) / slabs);
    const int64_t from = group * kChannelsPerTask;
    const int64_t to = smaller(op.channels, from + kChannelsPerTask);
    for (int64_t channel = from; channel < to; ++channel) {
      A* plane = out + op.plane(item, channel);
      fill_long(plane + volume.index(low, 0, 0), volume.index(high - low, 0, 0), A(0));
    }
    Spills<A> spills(op, {out + op.plane(item, from), int(to - from), 1, volume.size(), low, high});
    const int64_t start = item * op.count, end = start + op.count;
    for (int64_t begin = start; begin < end; begin += kChunk) {
      stop_if_interrupted();
      alignas(64) int64_t bricks[kChunk];
      const LocatedChunk<A> chunk(op, begin, end, low, high, [&bricks, op](int p, Site<A> site) {
        bricks[p] = Bricks(op).of(site) | -int64_t(!site.active);
      });
      if (slab == 0 && group == 0 && rejected[item] < 0) {
        if (const int p = chunk.first_rejected(); p < chunk.size) rejected[item] = begin + p;
      }
      for (int64_t channel = from; channel < to; ++channel) {
        spread_chunk(op, chunk, begin, channel, out + op.plane(item, channel));
      }
      spills.count(bricks, chunk.size);
    }
    spills.put_back();
  });
  const auto found = std::find_if(rejected.begin(), rejected.end(), [](auto p) { return p >= 0; });
  if (first_rejected.given() && found != rejected.end()) *first_rejected.data<int64_t>() = *found;
}

template <class Op, class T>
void gather_chunk(const Op op, const T* grad_grid, int64_t item, int64_t begin) {
  using A = typename Op::A;
  const LocatedChunk<A> chunk(op, begin, (item + 1) * op.count, 0, op.volume.n0,
                              [](int, Site<A>) {});
  const int count = chunk.size;
  alignas(64) A g0[kChunk] = {}, g1[kChunk] = {}, g2[kChunk] = {};
  alignas(64) T corners[4][kRowLength];
  for (int64_t channel = 0; channel < op.channels; ++channel) {
    stop_if_interrupted(channel);
    chunk.visit(
        grad_grid + op.plane(item, channel),
        [&](int p, int row, const T* at) { memcpy(corners[row] + 2 * p, at, 2 * sizeof(T)); },
        [&](int p, int c, const T* at) { corners[c >> 1][2 * p + (c & 1)] = at ? *at : T{}; });
    GK_INDEPENDENT
    for (int p = 0; p < count; ++p) {
      const auto corner = [&](int c) { return widen(corners[c >> 1][2 * p + (c & 1)]); };
      const Interpolated<A> at = interpolate(corner, chunk.f0[p], chunk.f1[p], chunk.f2[p]);
      const A given = op.value(begin + p, channel);
      const A value = chunk.flags[p] & chunk.kAllCorners ? given : 0;
      op.store_value_gradient(begin + p, channel, at.value);
      g0[p] += value * at.d0, g1[p] += value * at.d1, g2[p] += value * at.d2;
    }
  }
  GK_INDEPENDENT
  for (int p = 0; p < count; ++p) op.store_point_gradient(begin + p, g0[p], g1[p], g2[p]);
}

template <class Op, class T>
void gather(const Context& context, const Op& op, const T* grad_grid) {
  const int64_t chunks = ceil_div(op.count, kChunk);
  const int64_t cost = 8 * smaller<int64_t>(op.count, kChunk) * op.channels;
  parallel_ranges(context, op.batch * chunks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t item = chunk / chunks;
      gather_chunk(op, grad_grid, item, item * op.count + chunk % chunks * kChunk);
    }
  });
}

}  // namespace gridkit
