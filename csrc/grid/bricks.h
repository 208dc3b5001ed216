// Finds the crowds that would make a scatter's float32 sums long: see "Long sums" in
// docs/kernels.md. gridkit/grid/_common.py has the same numbers.
#pragma once

#include "grid/lattice.h"

namespace gridkit {

// A brick is crowded from this many points on.
constexpr int kCrowd = 128;
// The points of 8 bricks reach a vertex. A cloud no larger than 8 crowds needs no counting.
constexpr int kShortSum = 8 * kCrowd;

template <class Op>
bool may_sum_long(const Op& op) {
  return std::is_same_v<typename Op::A, float> && op.count > kShortSum;
}

// Sorts the boxes of a cloud's points into cubes of width^3, by their first vertex.
struct Bricks {
  Volume volume;
  int width;

  template <class Op>
  GK_SHARED_FN explicit Bricks(const Op& op) : volume(op.volume), width(op.width()) {}

  // A box starts up to `width` before the volume, and at most one vertex after it.
  GK_SHARED_FN int along_axis(int vertex) const { return int(unsigned(vertex + width) / width); }

  GK_SHARED_FN Volume all() const {
    return {along_axis(volume.n0) + 1, along_axis(volume.n1) + 1, along_axis(volume.n2) + 1};
  }

  template <class A>
  GK_SHARED_FN int64_t of(const Site<A>& site) const {
    return all().index(along_axis(site.v0), along_axis(site.v1), along_axis(site.v2));
  }

  // The vertices that the boxes of one brick cover.
  GK_SHARED_FN Volume patch() const { return {2 * width - 1, 2 * width - 1, 2 * width - 1}; }

  // Where vertex (i, j, k) of a site's box lies in the patch of its brick.
  template <class A>
  GK_SHARED_FN int64_t in_patch(const Site<A>& site, int i, int j, int k) const {
    return patch().index((site.v0 + width) % width + i, (site.v1 + width) % width + j,
                         (site.v2 + width) % width + k);
  }

  // The first vertex of a brick's patch, which may lie outside the volume.
  GK_SHARED_FN Vertex origin(int64_t brick) const {
    const Vertex at = all().vertex(brick);
    return {(at.v0 - 1) * width, (at.v1 - 1) * width, (at.v2 - 1) * width};
  }
};

}  // namespace gridkit
