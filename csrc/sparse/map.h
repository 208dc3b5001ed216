// A map from output rows to the input rows that they read. For the formats, see "Maps" and
// "Packed maps" in docs/kernels.md.
#pragma once

#include "common/array.h"

namespace gridkit {

constexpr int64_t kMaxOffsets = 1 << 30;

// A GPU's block takes a tile of columns, in which each bundle skips the offsets that it lacks.
constexpr int kTileRows = 128, kBundleRows = 8, kBundles = kTileRows / kBundleRows;

// 32 columns of one offset in a packed table.
struct Mark {
  static constexpr int kColumns = 32;

  uint32_t present;  // A bit for each column.
  int32_t start;     // Where their entries lie in the table.
};

// Each back end defines it. The GPU's code leaves the branches for them out.
bool reads_packed_maps();

// Whatever the arrays hold, `source` is an input row or -1, and `target` is an output row.
struct Map {
  const int32_t *table, *order;
  int offsets;
  int32_t rows;  // Of the input.
  int64_t columns, table_size;
  bool packed;

  // For a kernel that only rearranges a plain table.
  explicit Map(In table) : Map(table, {}, INT32_MAX) {}

  Map(In table, In order, int64_t input_rows)
      : table(table.data<int32_t>()),
        order(order.data<int32_t>()),
        offsets(int(table.shape[0])),
        rows(int32_t(smaller<int64_t>(input_rows, INT32_MAX))),
        columns(order.given() ? order.shape[0] : table.shape[1]),
        table_size(table.size()),
        packed(order.has_shape({kAny, 0})) {
    require(table.rank == 2 && within<int64_t>(table.shape[0], 1, kMaxOffsets),
            "a table [K, M] with 1 to 2^30 offsets");
    require(columns <= INT32_MAX, "a map of fewer than 2^31 columns");
    if (packed) {
      require(reads_packed_maps(), "an order [M], as only the CPU reads packed maps");
      require(table_size >= 2 * ceil_div(columns, Mark::kColumns) * offsets,
              "a packed table that holds the marks of all the order's columns");
    } else {
      require(!order.given() || order.has_shape({table.shape[1]}),
              "an order [M] for a table [K, M]");
    }
  }

  GK_SHARED_FN int32_t row_or_none(int32_t entry) const {
    return is_index(entry, rows) ? entry : -1;
  }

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
      const int64_t at = int64_t(found.start) + __builtin_popcount(found.present & (bit - 1));
      return is_index(at, table_size) ? row_or_none(table[at]) : -1;
    }
#endif
    return row_or_none(table[offset * columns + column]);
  }

  GK_SHARED_FN int32_t target(int64_t column) const {
#ifndef __CUDA_ARCH__
    if (packed) return int32_t(column);
#endif
    const int32_t row = order[column];
    return is_index(row, int32_t(columns)) ? row : int32_t(column);
  }

  // Where run `split` of `splits` equal runs of columns begins.
  GK_SHARED_FN int64_t split_begin(int64_t split, int64_t splits) const {
    return columns * split / splits;
  }
};

}  // namespace gridkit
