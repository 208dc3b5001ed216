// A map from output rows to the input rows that they read. For the formats, see "Maps" and
// "Packed maps" in docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

// 32 columns of one offset in a packed table.
struct Mark {
  static constexpr int kColumns = 32;

  uint32_t present;  // A bit for each column.
  int32_t start;     // Where their entries lie in the table.
};

struct Map {
  const int32_t *table, *order;
  int offsets;
  int64_t columns;
  bool packed;  // Never on a GPU, whose code leaves those branches out.

  Map(In table, In order)
      : table(table.data<int32_t>()),
        order(order.data<int32_t>()),
        offsets(int(table.shape[0])),
        columns(order.given() ? order.shape[0] : table.shape[1]),
        packed(order.rank == 2) {}

  GK_SHARED_FN Mark mark(int64_t offset, int64_t column) const {
    const int32_t* at =
        table + 2 * (offset * ceil_div(columns, Mark::kColumns) + column / Mark::kColumns);
    return {uint32_t(at[0]), at[1]};
  }

  GK_SHARED_FN int32_t source(int64_t offset, int64_t column) const {
#ifndef __CUDA_ARCH__
    if (packed) {
      const Mark found = mark(offset, column);
      const uint32_t bit = 1u << column % Mark::kColumns;
      if (!(found.present & bit)) return -1;
      const int earlier_entries = __builtin_popcount(found.present & (bit - 1));
      return table[found.start + earlier_entries];
    }
#endif
    return table[offset * columns + column];
  }

  GK_SHARED_FN int32_t target(int64_t column) const {
#ifndef __CUDA_ARCH__
    if (packed) return int32_t(column);
#endif
    return order[column];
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
