// Putting a map's columns in the order that suits a GPU.
#pragma once

#include "sparse/schedule.h"

namespace gridkit {

constexpr int kKeyBits = 63;
constexpr int kWorkBits = 11;  // For the most that TileWork can give.

// The place of the column's set of offsets in Gray order, where successive sets differ by one.
struct ColumnKey {
  Map map;
  uint64_t* keys;
  int32_t* columns;
  int sharing;  // Beyond 63 offsets, neighbouring ones share a bit.
  uint32_t edges = 0, corners = 0;

  ColumnKey(const Map& map, uint64_t* keys, int32_t* columns)
      : map(map), keys(keys), columns(columns), sharing(int(ceil_div(map.offsets, kKeyBits))) {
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
    keys[column] = key, columns[column] = int32_t(column);
  }
};

// In units of one bundle at one offset. An offset's weights and barrier cost about four more.
struct TileWork {
  const uint64_t* keys;
  uint64_t* work;
  int32_t* tiles;

  static GK_SHARED_FN int count(uint64_t bits) {
    return count_bits(uint32_t(bits)) + count_bits(uint32_t(bits >> 32));
  }

  GK_SHARED_FN void operator()(int64_t tile) const {
    uint64_t of_tile = 0;
    int total = 0;
    for (int bundle = 0; bundle < kBundles; ++bundle) {
      const uint64_t* rows = keys + tile * kTileRows + bundle * kBundleRows;
      uint64_t offsets = 0;
      for (int row = 0; row < kBundleRows; ++row) offsets |= rows[row] ^ rows[row] >> 1;
      total += count(offsets), of_tile |= offsets;
    }
    work[tile] = total + 4 * count(of_tile), tiles[tile] = int32_t(tile);
  }
};

struct ReorderColumn {
  static constexpr int kBatch = 9;

  Map from;
  const int32_t *columns, *tiles;
  int32_t *table, *order;

  GK_SHARED_FN void operator()(int64_t column) const {
    const int64_t tile = column / kTileRows;
    const int64_t from_tile = tile < from.columns / kTileRows ? tiles[tile] : tile;
    const int64_t taken = columns[from_tile * kTileRows + column % kTileRows];
    order[column] = int32_t(taken);
    // Several loads before their stores, as the compiler must expect the tables to overlap.
    for (int first = 0; first < from.offsets; first += kBatch) {
      int32_t rows[kBatch];
      for (int i = 0; i < kBatch; ++i)
        rows[i] = from.source(smaller(first + i, from.offsets - 1), taken);
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < from.offsets) table[(first + i) * from.columns + column] = rows[i];
      }
    }
  }
};

NewMap::NewMap(const Context& context, Workspace& workspace, bool sorts, Out table, Out order)
    : table_(table), order_(order.data<int32_t>()), sorts_(sorts) {
  const Map map(table, order, 0);
  require(order.given() || !sorts, "an order for a map that is sorted");
  if (!sorts) return;
  workspace.reserve(unsorted_, table.size());
  const int bits = int(ceil_div(map.offsets, ceil_div(map.offsets, kKeyBits)));
  columns_.reserve(context, workspace, int32_t(map.columns), bits);
  tiles_.reserve(context, workspace, int32_t(map.columns / kTileRows), kWorkBits);
}

// Both sorts descend. A long tile that started late would keep the GPU waiting, and the last tile,
// which is not whole and stays in its place, should have few offsets.
void NewMap::finish(const Context& context) {
  if (!sorts_) return;
  Map plain(table_);
  plain.table = unsorted_;
  for_each(context, plain.columns, ColumnKey(plain, columns_.keys(), columns_.values()));
  columns_.sort(context);
  for_each(context, plain.columns / kTileRows,
           TileWork{columns_.keys(), tiles_.keys(), tiles_.values()});
  tiles_.sort(context);
  for_each(
      context, plain.columns,
      ReorderColumn{plain, columns_.values(), tiles_.values(), table_.data<int32_t>(), order_});
}

}  // namespace gridkit
