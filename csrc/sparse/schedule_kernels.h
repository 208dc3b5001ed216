// Putting a map's columns in the order that suits a GPU.
#pragma once

#include "sparse/kernels.h"
#include "sparse/map.h"

namespace gridkit {

// The place of the column's set of offsets in Gray order, where successive sets differ by one.
// Beyond 63 offsets, neighbouring ones share a bit.
template <class Key>
struct ColumnKey {
  Map map;
  Key* keys;

  GK_SHARED_FN void operator()(int64_t column) const {
    const int sharing = int(ceil_div(map.offsets, 63));
    int64_t key = 0;
    for (int k = 0; k < map.offsets; ++k) key |= int64_t(map.source(k, column) >= 0) << k / sharing;
    for (int shift = 1; shift < 64; shift *= 2) key ^= key >> shift;
    keys[column] = Key(key);
  }
};

struct ReorderColumn {
  Map from;
  const int64_t* columns;
  int32_t *table, *order;

  ReorderColumn(In from, In columns, Out table, Out order)
      : from(from),
        columns(columns.data<int64_t>()),
        table(table.data<int32_t>()),
        order(order.data<int32_t>()) {}

  GK_SHARED_FN void operator()(int64_t column) const {
    const int64_t taken = columns[column];
    order[column] = int32_t(taken);
    for (int k = 0; k < from.offsets; ++k) table[k * from.columns + column] = from.source(k, taken);
  }
};

void column_keys(const Context& context, In table, Out keys) {
  with_integer_type(keys, [&](auto zero) {
    using Key = decltype(zero);
    for_each(context, keys.size(), ColumnKey<Key>{Map(table), keys.data<Key>()});
  });
}

void reorder_columns(const Context& context, In table, In columns, Out ordered, Out order) {
  for_each(context, order.size(), ReorderColumn(table, columns, ordered, order));
}

}  // namespace gridkit
