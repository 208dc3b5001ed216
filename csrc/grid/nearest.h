// The nearest point of another cloud, for the chamfer distance: see "The nearest point" in
// docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

template <class A>
struct NearestSearch {
  int64_t batch, count, candidates;
  const A* queries;
  const A* points;
  int64_t* nearest;

  NearestSearch(In queries, In points, Out nearest)
      : batch(queries.shape[0]),
        count(queries.shape[1]),
        candidates(points.shape[1]),
        queries(queries.data<A>()),
        points(points.data<A>()),
        nearest(nearest.data<int64_t>()) {
    require(queries.has_shape({batch, count, 3}) && points.has_shape({batch, candidates, 3}) &&
                candidates > 0,
            "queries [B, N, 3] and points [B, M, 3], with M above 0");
  }
};

// Never fused, so that every device breaks near ties alike. V is A, or a vector of them.
template <class V>
GK_SHARED_FN V squared_length(V x, V y, V z) {
  return (rounded_product(x, x) + rounded_product(y, y)) + rounded_product(z, z);
}

template <class V, class A>
GK_SHARED_FN V squared_distance(V x, V y, V z, const A* point) {
  return squared_length(x - point[0], y - point[1], z - point[2]);
}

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
