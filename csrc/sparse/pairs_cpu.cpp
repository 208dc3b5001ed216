// The CPU's layers need no lists. These are what the self-test compares a GPU's with.
#include "sparse/pairs.h"

#include "sparse/kernels.h"

namespace gridkit {

void list_pairs(const Context&, In table, In order, Out pairs) {
  const Map map(table, order, INT32_MAX);
  const PairLists lists(pairs, map);
  std::vector<int32_t> columns(map.columns, -1);
  const PairsByRow by_row{map, columns.data()};
  for (int64_t column = 0; column < map.columns; ++column) by_row.note(column);
  std::vector<int64_t> before{0};
  for (int offset = 0; offset < map.offsets; ++offset) {
    int64_t count = 0;
    for (int64_t row = 0; row < lists.capacity; ++row) {
      lists.of(offset)[row] = {-1, -1};
      if (const Pair pair = by_row(offset, row); pair.source >= 0) lists.of(offset)[count++] = pair;
    }
    before.push_back(before.back() + count);
  }
  for (int k = 0; k < map.offsets; ++k) lists.set_head(k, before[k], before[k + 1], before.back());
}

}  // namespace gridkit
