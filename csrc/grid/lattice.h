// The geometry that all point-to-grid operators share.
//
// An operator describes itself to the shared kernels as a Cloud with these members:
//   width()                               the side of the box of vertices that a point touches
//   locate(point)                         the box's first vertex, as a Site
//   share(site, point, channel, i, j, k)  what the point adds to that vertex of the box
#pragma once

#include "common/array.h"

namespace gridkit {

struct Vertex {
  int v0, v1, v2;
};

// Axes are in memory order: axis 2 is the fastest.
struct Volume {
  int n0, n1, n2;

  static Volume of(In grid) {
    const int64_t* sides = grid.shape + grid.rank - 3;
    require(larger(sides[0], larger(sides[1], sides[2])) <= 1 << 24,
            "a grid with sides up to 2^24");
    return {int(sides[0]), int(sides[1]), int(sides[2])};
  }

  GK_SHARED_FN int64_t size() const { return int64_t(n0) * n1 * n2; }

  GK_SHARED_FN int64_t index(int v0, int v1, int v2) const {
    return (int64_t(v0) * n1 + v1) * n2 + v2;
  }

  GK_SHARED_FN Vertex vertex(int64_t index) const {
    return {int(index / n2 / n1), int(index / n2 % n1), int(index % n2)};
  }

  GK_SHARED_FN bool contains(int v0, int v1, int v2) const {
    return (unsigned(v0) < unsigned(n0)) & (unsigned(v1) < unsigned(n1)) &
           (unsigned(v2) < unsigned(n2));
  }
};

struct Cloud {
  int64_t batch, count, channels;
  Volume volume;

  GK_SHARED_FN int64_t total() const { return batch * count; }

  // Where a channel's volume starts in a [B, C, ...] grid.
  GK_SHARED_FN int64_t plane(int64_t item, int64_t channel) const {
    return (item * channels + channel) * volume.size();
  }
};

template <class A>
struct Site {
  int v0, v1, v2;
  A f0, f1, f2;  // The position inside the cell, in [0, 1].
  bool active;   // False if the point touches no vertex.
  bool rejected;
};

// Orders boxes by their first vertex, which may lie up to `width` before the volume.
GK_SHARED_FN int64_t box_key(Volume volume, int width, int v0, int v1, int v2) {
  const Volume padded{volume.n0 + width, volume.n1 + width, volume.n2 + width};
  return padded.index(v0 + width, v1 + width, v2 + width);
}

template <class Op>
GK_SHARED_FN int64_t point_key(const Op& op, int64_t point) {
  const auto site = op.locate(point);
  return site.active ? box_key(op.volume, op.width(), site.v0, site.v1, site.v2) : -1;
}

}  // namespace gridkit
