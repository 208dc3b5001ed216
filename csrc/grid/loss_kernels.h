// The entry points of the gridding loss, for a back end that has defined for_each.
#pragma once

#include "grid/kernels.h"
#include "grid/loss.h"

namespace gridkit {

void cell_keys(const Context& context, In positions, Out keys) {
  require(positions.has_shape({kAny, kAny, 3}), "positions [B, N, 3]");
  with_wide_type(positions, [&](auto zero) {
    using A = decltype(zero);
    for_each(context, keys.size(), CellKeys<A>{positions.data<A>(), keys.data<int64_t>()});
  });
}

void cell_differences(const Context& context, In positions, int64_t predicted, In keys, In order,
                      Out sums, Out slopes) {
  with_wide_type(positions, [&](auto zero) {
    using A = decltype(zero);
    for_each(context, keys.size(),
             CellDifferences<A>{keys.shape[1], predicted, positions.data<A>(), keys.data<int64_t>(),
                                order.data<int64_t>(), sums.data<A>(), slopes.data<A>()});
  });
}

}  // namespace gridkit
