// A map as lists of pairs, which a GPU's weight gradient reads. See "The CUDA weight gradient" in
// docs/kernels.md.
#pragma once

#include "sparse/map.h"

namespace gridkit {

// An input row and the output row that reads it, or -1 twice.
struct alignas(8) Pair {
  int32_t source, target;
};

// [K, 2 + capacity, 2]: for each offset a head, and then its pairs in the order of their targets.
// The capacity is the map's columns, rounded up to whole runs.
struct PairLists {
  static constexpr int kRun = 64;

  // The pairs of the earlier offsets, of those with this one, and of all are counted in runs.
  struct alignas(16) Head {
    int32_t pairs, before, through, total;
  };

  Pair* all;
  int offsets;
  int64_t capacity;

  PairLists(In pairs, const Map& map)
      : all(reinterpret_cast<Pair*>(pairs.data<int32_t>())),
        offsets(map.offsets),
        capacity(round_up(map.columns, kRun)) {
    require(!map.packed && pairs.has_shape({offsets, 2 + capacity, 2}) &&
                reinterpret_cast<uintptr_t>(all) % sizeof(Head) == 0,
            "a plain map, and aligned lists of its pairs");
    require(offsets * (capacity / kRun) <= INT32_MAX && capacity <= INT32_MAX,
            "a table of fewer than 2^37 entries");
  }

  GK_SHARED_FN Pair* of(int offset) const { return all + offset * (2 + capacity) + 2; }
  GK_SHARED_FN Head& head(int offset) const { return *reinterpret_cast<Head*>(of(offset) - 2); }

  GK_SHARED_FN void set_head(int offset, int64_t before, int64_t through, int64_t total) const {
    head(offset) = {int32_t(through - before), int32_t(before / kRun), int32_t(through / kRun),
                    int32_t(total / kRun)};
  }
};

// The pair of each output row at each offset.
struct PairsByRow {
  Map map;
  int32_t* columns;  // Of each row. One that the order never names has any number.

  GK_SHARED_FN void note(int64_t column) const { columns[map.target(column)] = int32_t(column); }

  GK_SHARED_FN Pair operator()(int offset, int64_t row) const {
    // No load has a condition, so that those of several rows can overlap.
    const int32_t column = columns[smaller(row, map.columns - 1)];
    const bool exists = row < map.columns && is_index(column, int32_t(map.columns));
    const int32_t source = map.source(offset, exists ? column : 0);
    return exists && source >= 0 ? Pair{source, int32_t(row)} : Pair{-1, -1};
  }
};

}  // namespace gridkit
