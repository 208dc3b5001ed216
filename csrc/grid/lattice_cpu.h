#pragma once

#include "common/pages.h"
#include "common/parallel.h"
#include "grid/lattice.h"

namespace gridkit {

template <class Op>
void write_keys(const Context& context, const Op& op, Out keys) {
  int64_t* out = keys.data<int64_t>();
  parallel_ranges(context, op.total(), 4, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) out[point] = point_key(op, point);
  });
}

}  // namespace gridkit
