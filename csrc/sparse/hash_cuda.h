// Filling a hash table on a GPU.
#pragma once

#include "common/device.h"
#include "sparse/hash.h"

namespace gridkit {

template <class Sites>
__device__ __forceinline__ void insert_atomically(const HashTable<Sites>& table, int64_t name) {
  const auto claim = [](int64_t* slot, int64_t entry) {
    return atomic_compare_swap(slot, SiteTable::kEmpty, entry);
  };
  table.insert(name, claim, [](int64_t* slot, int64_t entry) { atomic_min_index(slot, entry); });
}

// The slots have been set to -1.
struct InsertRow {
  SiteTable table;

  __device__ void operator()(int64_t row) const { insert_atomically(table, row); }
};

}  // namespace gridkit
