// The nearest point of another cloud, for the chamfer distance.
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
        nearest(nearest.data<int64_t>()) {}
};

// Never fused, so that every device breaks near ties alike. V is A, or a vector of them.
template <class V, class A>
GK_SHARED_FN V squared_distance(V x, V y, V z, const A* point) {
  const V dx = x - point[0], dy = y - point[1], dz = z - point[2];
  return (rounded_product(dx, dx) + rounded_product(dy, dy)) + rounded_product(dz, dz);
}

}  // namespace gridkit
