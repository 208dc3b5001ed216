// A map from output rows to the input rows that they read. kernels.h has the format.
#pragma once

#include "common/array.h"

namespace gridkit {

struct Map {
  const int32_t *table, *order;
  int offsets;
  int64_t columns;

  Map(In table, In order)
      : table(table.data<int32_t>()),
        order(order.data<int32_t>()),
        offsets(int(table.shape[0])),
        columns(table.shape[1]) {}

  GK_SHARED_FN int32_t source(int64_t offset, int64_t column) const {
    return table[offset * columns + column];
  }

  GK_SHARED_FN int32_t source_or_none(int offset, int64_t column, int64_t end) const {
    return column < end ? source(offset, column) : -1;
  }

  // Where run `split` of `splits` equal runs of columns begins.
  GK_SHARED_FN int64_t split_begin(int64_t split, int64_t splits) const {
    return columns * split / splits;
  }
};

}  // namespace gridkit
