// The weights of a trilinear interpolation among sites, for a back end that has defined for_each.
#pragma once

#include "sparse/kernels.h"

namespace gridkit {

template <class A>
struct CornerWeights {
  const A* positions;
  const int32_t* table;
  int64_t count;
  int axes;
  bool normalizes;
  int64_t* rows;
  A* weights;

  // The first axis has the corner's highest bit.
  GK_SHARED_FN A weight(int64_t point, int corner) const {
    A product = table[corner * count + point] >= 0;
    for (int axis = 0; axis < axes; ++axis) {
      const A position = positions[point * axes + axis], upper = position - std::floor(position);
      product = rounded_product(product, corner >> (axes - 1 - axis) & 1 ? upper : 1 - upper);
    }
    return product;
  }

  GK_SHARED_FN void operator()(int64_t point) const {
    const int64_t first = point << axes;
    A total = 0;
    for (int corner = 0; corner < 1 << axes; ++corner) {
      rows[first + corner] = table[corner * count + point];
      total += weights[first + corner] = weight(point, corner);
    }
    for (int corner = 0; normalizes && total > 0 && corner < 1 << axes; ++corner) {
      weights[first + corner] /= total;
    }
  }
};

void corner_weights(const Context& context, In positions, In table, bool normalizes, Out rows,
                    Out weights) {
  const int64_t count = positions.shape[0], axes = positions.shape[1];
  require(positions.rank == 2 && within<int64_t>(axes, 1, 4) && table.has_shape({1 << axes, count}),
          "positions [N, D] of 1 to 4 axes, and a table [2^D, N]");
  with_wide_type(positions, [&](auto zero) {
    using A = decltype(zero);
    for_each(context, count,
             CornerWeights<A>{positions.data<A>(), table.data<int32_t>(), count, int(axes),
                              normalizes, rows.data<int64_t>(), weights.data<A>()});
  });
}

}  // namespace gridkit
