// The steps that make maps, each for one item.
#pragma once

#include "sparse/hash.h"
#include "sparse/map.h"
#include "sparse/window.h"

namespace gridkit {

inline bool names_each_once(Ints list, int64_t count) {
  std::vector<bool> seen(list.size());
  for (const int32_t number : list) {
    if (!is_index<int64_t>(number, list.size()) || seen[number]) return false;
    seen[number] = true;
  }
  return int64_t(list.size()) == count;
}

// Fills in the entries that exist. The rest of the table has been set to -1.
struct Neighbors {
  SiteTable fine;
  Coords coarse;
  Window window;
  const int32_t* mirror;
  int32_t* table = nullptr;

  // The slots and the table are left to the caller.
  Neighbors(In fine, In coarse, Ints offsets, Ints stride, Ints mirror)
      : fine(Coords(fine), nullptr, slots_for(Coords(fine).rows, 2)),
        coarse(coarse),
        window(offsets, stride, this->coarse.width - 1),
        mirror(mirror.empty() ? nullptr : mirror.data()) {
    require(fine.shape[1] == coarse.shape[1], "two levels with the same number of axes");
    require(mirror.empty() ||
                (names_each_once(mirror, window.count) && fine.shape[0] == coarse.shape[0]),
            "a mirror only between the same sites, which names each offset once");
  }

  GK_SHARED_FN bool is_centre(int k) const { return mirror != nullptr && mirror[k] == k; }
  GK_SHARED_FN bool is_left_to_its_mirror(int k) const {
    return mirror != nullptr && mirror[k] < k;
  }

  GK_SHARED_FN Cell wanted(int k, int64_t column) const {
    return window.shifted(window.scaled(coarse.cell(column)), k);
  }

  GK_SHARED_FN void link(int k, int64_t column, int32_t row) const {
    if (row < 0) return;
    table[k * coarse.rows + column] = row;
    if (mirror != nullptr) table[mirror[k] * coarse.rows + row] = int32_t(column);
  }

  GK_SHARED_FN void operator()(int64_t item) const {
    const int k = int(item / coarse.rows);
    const int64_t column = item - k * coarse.rows;
    if (is_left_to_its_mirror(k)) return;
    if (!coarse.is_site(column)) return;
    link(k, column, int32_t(is_centre(k) ? column : fine.find(wanted(k, column))));
  }
};

// The rows of a window that is its stride: see "Parents" in docs/kernels.md.
struct Parents {
  const int32_t *parents, *offset_of;
  int64_t fine_rows, coarse_rows;
  int32_t offsets;
  int32_t* table = nullptr;

  Parents(In parents, Ints offset_of, int64_t coarse_rows)
      : parents(parents.data<int32_t>()),
        offset_of(offset_of.data()),
        fine_rows(parents.shape[0]),
        coarse_rows(coarse_rows),
        offsets(int32_t(offset_of.size())) {
    require(parents.has_shape({kAny, 2}) && fine_rows <= INT32_MAX,
            "parents [N, 2] of fewer than 2^31 rows");
    require(offsets > 0 && names_each_once(offset_of, offsets), "a position for each offset");
    require(within<int64_t>(coarse_rows, 0, INT32_MAX), "0 to 2^31 - 1 coarse rows");
  }

  GK_SHARED_FN int32_t parent(int64_t row) const { return parents[2 * row]; }

  // The offset at which its parent reads the row, or -1.
  GK_SHARED_FN int32_t offset(int64_t row) const {
    const int32_t position = parents[2 * row + 1];
    if (!is_index<int64_t>(parent(row), coarse_rows) || !is_index(position, offsets)) return -1;
    return offset_of[position];
  }
};

// The table [K, coarse rows] has been set to -1.
struct ListChild {
  Parents of;

  GK_SHARED_FN void operator()(int64_t row) const {
    const int32_t k = of.offset(row);
    if (is_index(k, of.offsets)) of.table[k * of.coarse_rows + of.parent(row)] = int32_t(row);
  }
};

// Writes one whole column of a table [K, fine rows].
struct ListParent {
  Parents of;

  GK_SHARED_FN void operator()(int64_t row) const {
    const int32_t own = of.offset(row), parent = of.parent(row);
    for (int32_t k = 0; k < of.offsets; ++k)
      of.table[k * of.fine_rows + row] = k == own ? parent : -1;
  }
};

// The inverse has been set to -1.
struct InvertColumn {
  Map map;
  int32_t* inverse = nullptr;

  InvertColumn(In table, In order, In inverse) : map(table, order, inverse.shape[1]) {
    require(inverse.has_shape({map.offsets, map.rows}), "an inverse of fewer than 2^31 columns");
  }

  GK_SHARED_FN void operator()(int64_t column) const {
    const int32_t target = map.target(column);
    for (int k = 0; k < map.offsets; ++k) {
      const int32_t row = map.source(k, column);
      if (row >= 0) inverse[int64_t(k) * map.rows + row] = target;
    }
  }
};

// marks is [K, ceil(M / 32), 2]. A mark's start first holds the number of its entries.
struct MarkPresent {
  Map map;
  int32_t* marks;

  MarkPresent(In table, Out marks) : map(table), marks(marks.data<int32_t>()) {
    require(table.size() < 1 << 30, "a table of fewer than 2^30 entries to pack");
  }

  GK_SHARED_FN const int32_t* entries(int64_t mark, int& count) const {
    const int64_t across = ceil_div(map.columns, Mark::kColumns), k = mark / across;
    const int64_t first = (mark - k * across) * Mark::kColumns;
    count = int(smaller<int64_t>(Mark::kColumns, map.columns - first));
    return map.table + k * map.columns + first;
  }

  GK_SHARED_FN void operator()(int64_t mark) const {
    int count, found = 0;
    const int32_t* from = entries(mark, count);
    uint32_t present = 0;
    for (int c = 0; c < count; ++c) present |= uint32_t(from[c] >= 0) << c, found += from[c] >= 0;
    marks[2 * mark] = int32_t(present), marks[2 * mark + 1] = found;
  }
};

struct PackEntries {
  MarkPresent marked;
  const int32_t* ends;
  int64_t marks;
  int32_t* packed;

  PackEntries(In table, In marks, In ends, Out packed)
      : marked(table, marks),
        ends(ends.data<int32_t>()),
        marks(ends.size()),
        packed(packed.data<int32_t>()) {}

  GK_SHARED_FN int64_t start(int64_t mark) const {
    return 2 * marks + (mark > 0 ? ends[mark - 1] : 0);
  }

  // The item after the last mark clears the room that is left.
  GK_SHARED_FN void operator()(int64_t mark) const {
    int64_t at = start(mark);
    if (mark == marks) {
      for (; at % marked.map.offsets != 0; ++at) packed[at] = 0;
      return;
    }
    uint32_t present = packed[2 * mark] = marked.marks[2 * mark];
    packed[2 * mark + 1] = int32_t(at);
    int count;
    for (const int32_t* from = marked.entries(mark, count); present != 0; present &= present - 1) {
      packed[at++] = from[trailing_zeros(present)];
    }
  }
};

}  // namespace gridkit
