// The nearest point of another cloud, for the chamfer distance: see "The nearest point" in
// docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

// Never fused, so that every device breaks near ties alike. V is A, or a vector of them.
template <class V>
GK_SHARED_FN V squared_length(V x, V y, V z) {
  return (rounded_product(x, x) + rounded_product(y, y)) + rounded_product(z, z);
}

template <class V, class A>
GK_SHARED_FN V squared_distance(V x, V y, V z, const A* point) {
  return squared_length(x - point[0], y - point[1], z - point[2]);
}

// Item b of the batch has the clouds 2b and 2b + 1. Each searches the other.
template <class A>
struct CloudPairs {
  int64_t batch, split, both;
  const A *firsts, *seconds;
  int64_t* nearest;
  A *there, *back;

  CloudPairs(In a, In b, Out nearest, Out there, Out back)
      : batch(a.shape[0]),
        split(a.shape[1]),
        both(split + b.shape[1]),
        firsts(a.data<A>()),
        seconds(b.data<A>()),
        nearest(nearest.data<int64_t>()),
        there(there.data<A>()),
        back(back.data<A>()) {
    require(
        a.has_shape({batch, kAny, 3}) && b.has_shape({batch, kAny, 3}) && split > 0 && split < both,
        "clouds [B, N, 3] and [B, M, 3], with N and M above 0");
  }

  GK_SHARED_FN int64_t count(int64_t cloud) const { return cloud % 2 ? both - split : split; }
  // Where it starts in an array [B, N + M].
  GK_SHARED_FN int64_t first(int64_t cloud) const { return cloud / 2 * both + cloud % 2 * split; }
  GK_SHARED_FN const A* point(int64_t cloud, int64_t index) const {
    return (cloud % 2 ? seconds : firsts) + 3 * (cloud / 2 * count(cloud) + index);
  }

  // Both indices count within their own clouds.
  GK_SHARED_FN void answer(int64_t cloud, int64_t query, int64_t found) const {
    const A* own = point(cloud, query);
    nearest[first(cloud) + query] = cloud % 2 ? found : split + found;
    A* squares = cloud % 2 ? back : there;
    squares[cloud / 2 * count(cloud) + query] =
        squared_distance(own[0], own[1], own[2], point(cloud ^ 1, found));
  }
};

// Other points are at no finite distance from anything.
template <class A>
GK_SHARED_FN bool is_finite(const A* point) {
  return (point[0] - point[0] == 0) & (point[1] - point[1] == 0) & (point[2] - point[2] == 0);
}

// The smallest box around some points. It starts empty, and is then infinitely far from all.
template <class A>
struct Box {
  A low[3] = {A(INFINITY), A(INFINITY), A(INFINITY)};
  A high[3] = {-A(INFINITY), -A(INFINITY), -A(INFINITY)};

  GK_SHARED_FN void include(const A* from, const A* to) {
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = smaller(low[axis], from[axis]);
      high[axis] = larger(high[axis], to[axis]);
    }
  }

  // It rounds in the same steps as squared_distance, and rounding keeps order. So it is never more
  // than what that gives for a point inside, to the last bit.
  template <class V>
  GK_SHARED_FN V least_distance(V x, V y, V z) const {
    return squared_length(gap(x, 0), gap(y, 1), gap(z, 2));
  }

 private:
  template <class V>
  GK_SHARED_FN V gap(V position, int axis) const {
    const V below = low[axis] - position, above = position - high[axis];
    const V outside = below > above ? below : above;
    return outside > V{} ? outside : V{};
  }
};

// A point's squared distance and index, or the least of each that a box can hold. A search starts
// from {infinity, 0}, and its result is the first of all matches in the order of `beats`.
template <class Distance, class Index>
struct Match {
  Distance distance;
  Index index;

  GK_SHARED_FN auto beats(const Match& other) const {
    return (distance < other.distance) | ((distance == other.distance) & (index < other.index));
  }
};

}  // namespace gridkit
