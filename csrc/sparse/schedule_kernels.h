// Putting a map's columns in the order that suits a GPU.
#pragma once

#include "sparse/kernels.h"
#include "sparse/map.h"

namespace gridkit {

constexpr int kKeyBits = 63;

// The place of the column's set of offsets in Gray order, where successive sets differ by one.
template <class Key>
struct ColumnKey {
  Map map;
  Key* keys;
  int sharing;  // Beyond 63 offsets, neighbouring ones share a bit.
  uint32_t edges = 0, corners = 0;

  ColumnKey(In table, Out keys)
      : map(table), keys(keys.data<Key>()), sharing(int(ceil_div(map.offsets, kKeyBits))) {
    // 27 offsets are taken for a cube. If they are not, the order is as good as any other.
    for (int k = 0; k < 27 && map.offsets == 27; ++k) {
      const int axes = (k / 9 != 1) + (k / 3 % 3 != 1) + (k % 3 != 1);
      edges |= uint32_t(axes == 2) << k, corners |= uint32_t(axes == 3) << k;
    }
  }

  // The sort gathers the columns that have an offset best if that has a high bit. Those go to a
  // cube's corners and then its edges, which are the rarest neighbours on a surface.
  GK_SHARED_FN int bit(int k) const {
    if (corners == 0) return k / sharing;
    const uint32_t others = ~(edges | corners), before = (1u << k) - 1;
    if (corners >> k & 1) return 19 + count_bits(corners & before);
    return edges >> k & 1 ? 7 + count_bits(edges & before) : count_bits(others & before);
  }

  GK_SHARED_FN void operator()(int64_t column) const {
    int64_t key = 0;
    for (int k = 0; k < map.offsets; ++k) key |= int64_t(map.source(k, column) >= 0) << bit(k);
    for (int shift = 1; shift < 64; shift *= 2) key ^= key >> shift;
    keys[column] = Key(key);
  }
};

// In units of one bundle at one offset. An offset's weights and barrier cost about four more.
template <class Key>
struct TileWork {
  const Key* keys;
  int32_t* work;

  static GK_SHARED_FN int count(uint64_t bits) {
    return count_bits(uint32_t(bits)) + count_bits(uint32_t(bits >> 32));
  }

  GK_SHARED_FN void operator()(int64_t tile) const {
    Key of_tile = 0;
    int total = 0;
    for (int bundle = 0; bundle < kBundles; ++bundle) {
      const Key* rows = keys + tile * kTileRows + bundle * kBundleRows;
      Key offsets = 0;
      for (int row = 0; row < kBundleRows; ++row) offsets |= rows[row] ^ rows[row] >> 1;
      total += count(offsets), of_tile |= offsets;
    }
    work[tile] = total + 4 * count(of_tile);
  }
};

struct ReorderColumn {
  Map from;
  const int64_t *columns, *tiles;
  int32_t *table, *order;

  ReorderColumn(In from, In columns, In tiles, Out table, Out order)
      : from(from),
        columns(columns.data<int64_t>()),
        tiles(tiles.data<int64_t>()),
        table(table.data<int32_t>()),
        order(order.data<int32_t>()) {}

  GK_SHARED_FN void operator()(int64_t column) const {
    const int64_t tile = column / kTileRows;
    const bool moves = tiles != nullptr && tile < from.columns / kTileRows;
    const int64_t from_tile = moves ? tiles[tile] : tile;
    const int64_t taken = columns[from_tile * kTileRows + column % kTileRows];
    order[column] = int32_t(taken);
    for (int k = 0; k < from.offsets; ++k) table[k * from.columns + column] = from.source(k, taken);
  }
};

void column_keys(const Context& context, In table, Out keys) {
  with_integer_type(keys, [&](auto zero) {
    using Key = decltype(zero);
    for_each(context, keys.size(), ColumnKey<Key>(table, keys));
  });
}

void tile_work(const Context& context, In keys, Out work) {
  with_integer_type(keys, [&](auto zero) {
    using Key = decltype(zero);
    for_each(context, work.size(), TileWork<Key>{keys.data<Key>(), work.data<int32_t>()});
  });
}

void reorder_columns(const Context& context, In table, In columns, In tiles, Out ordered,
                     Out order) {
  for_each(context, order.size(), ReorderColumn(table, columns, tiles, ordered, order));
}

}  // namespace gridkit
