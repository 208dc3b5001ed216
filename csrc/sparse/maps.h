// The steps that make sites and maps, each for one item. A step that returns a bool says whether
// its row was in range.
#pragma once

#include "sparse/hash.h"
#include "sparse/map.h"

namespace gridkit {

// The same as COORDINATE_LIMIT in gridkit/sparse.
constexpr int64_t kCoordinateLimit = 1 << 30;

template <class T>
struct Quantize {
  using A = Wide<T>;

  const T* points;
  const A* sizes;
  const int64_t* batch;
  int32_t* coords;
  int axes;

  Quantize(In points, In sizes, In batch, Out coords)
      : points(points.data<T>()),
        sizes(sizes.data<A>()),
        batch(batch.data<int64_t>()),
        coords(coords.data<int32_t>()),
        axes(int(points.shape[1])) {}

  GK_SHARED_FN bool operator()(int64_t row) const {
    const int64_t item = batch != nullptr ? batch[row] : 0;
    bool fine = within<int64_t>(item, 0, kCoordinateLimit);
    coords[row * (axes + 1)] = fine ? int32_t(item) : 0;
    for (int axis = 0; axis < axes; ++axis) {
      // A true division: a product with the reciprocal puts some points into another cell.
      const A position = widen(points[row * axes + axis]) / sizes[axis];
      const bool fits = within<A>(position, -kCoordinateLimit, kCoordinateLimit);
      coords[row * (axes + 1) + 1 + axis] = floor_to_int<A>(fits ? position : 0);
      fine &= fits;
    }
    return fine;
  }
};

// fine = coarse * stride + offsets[k]
struct Window {
  const int32_t *offsets, *stride;
  int count, axes;

  Window(In offsets, In stride)
      : offsets(offsets.data<int32_t>()),
        stride(stride.data<int32_t>()),
        count(int(offsets.shape[0])),
        axes(int(offsets.shape[1])) {}

  GK_SHARED_FN Cell scaled(Cell cell) const {
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis < axes) cell.at[axis + 1] *= stride[axis];
    }
    return cell;
  }

  GK_SHARED_FN Cell shifted(Cell cell, int k) const {
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis < axes) cell.at[axis + 1] += offsets[int64_t(k) * axes + axis];
    }
    return cell;
  }
};

enum class Rule {
  floor,     // floor(c / stride)
  window,    // the coarse site that has c at this offset of its window
  generate,  // the fine site at this offset of c's window
};

struct ReachSites {
  Coords from;
  Window window;
  const int32_t* shape;
  Rule rule;
  int32_t* sites;

  ReachSites(In coords, In offsets, In stride, In shape, int rule, Out sites)
      : from(coords),
        window(offsets, stride),
        shape(shape.data<int32_t>()),
        rule(Rule(rule)),
        sites(sites.data<int32_t>()) {}

  GK_SHARED_FN bool operator()(int64_t row) const {
    const int32_t* in = from.values + row * from.width;
    bool fine = true;
    for (int64_t k = 0; k < window.count; ++k) {
      int32_t* out = sites + (k * from.rows + row) * from.width;
      bool exists = true, fits = true;
      for (int axis = 0; axis < window.axes; ++axis) {
        const int32_t step = window.stride[axis], offset = window.offsets[k * window.axes + axis];
        int64_t at = int64_t(in[axis + 1]) * step + offset;
        if (rule != Rule::generate) {
          const int32_t moved = in[axis + 1] - offset, rest = moved % step;
          at = moved / step - (rest < 0);
          exists &= rule == Rule::floor || rest == 0;
        }
        exists &= shape == nullptr || within<int64_t>(at, 0, shape[axis] - 1);
        fits &= within(at, -kCoordinateLimit, kCoordinateLimit);
        out[axis + 1] = int32_t(at);
      }
      out[0] = exists ? in[0] : -1;
      fine &= fits || !exists;
    }
    return fine;
  }
};

template <class I>
struct Inside {
  const I* coords;
  const int32_t *low, *high;
  int width;

  Inside(In coords, In low, In high)
      : coords(coords.data<I>()),
        low(low.data<int32_t>()),
        high(high.data<int32_t>()),
        width(int(coords.shape[1])) {}

  GK_SHARED_FN bool operator()(int64_t row) const {
    bool fine = true;
    for (int axis = 0; axis < width; ++axis) {
      fine &= within<I>(coords[row * width + axis], low[axis], high[axis]);
    }
    return fine;
  }
};

struct FirstRow {
  SiteTable table;
  int32_t* first;

  GK_SHARED_FN void operator()(int64_t row) const {
    const Cell cell = table.sites.cell(row);
    first[row] = cell.at[0] < 0 ? -1 : table.find(cell);
  }
};

// Fills in the entries that exist. The rest of the table has been set to -1.
struct Neighbors {
  SiteTable fine;
  Coords coarse;
  Window window;
  const int32_t* mirror;
  int32_t* table;

  Neighbors(In fine, In coarse, In offsets, In stride, In mirror, Out slots, Out table)
      : fine(fine, slots),
        coarse(coarse),
        window(offsets, stride),
        mirror(mirror.data<int32_t>()),
        table(table.data<int32_t>()) {}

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
    link(k, column, is_centre(k) ? int32_t(column) : fine.find(wanted(k, column)));
  }
};

// The inverse has been set to -1.
struct InvertColumn {
  Map map;
  int32_t* inverse;
  int64_t rows;

  GK_SHARED_FN void operator()(int64_t column) const {
    for (int k = 0; k < map.offsets; ++k) {
      const int32_t row = map.source(k, column);
      if (row >= 0) inverse[k * rows + row] = map.target(column);
    }
  }
};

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

// marks is [K, ceil(M / 32), 2]. A mark's start first holds the number of its entries.
struct MarkPresent {
  Map map;
  int32_t* marks;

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
      : marked{{table, {}}, marks.data<int32_t>()},
        ends(ends.data<int32_t>()),
        marks(ends.size()),
        packed(packed.data<int32_t>()) {}

  // The item after the last mark clears the room that is left.
  GK_SHARED_FN void operator()(int64_t mark) const {
    int64_t at = 2 * marks + (mark > 0 ? ends[mark - 1] : 0);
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

struct ReorderColumn {
  Map from;
  const int64_t* columns;
  int32_t *table, *order;

  ReorderColumn(In from, In columns, Out table, Out order)
      : from(from, {}),
        columns(columns.data<int64_t>()),
        table(table.data<int32_t>()),
        order(order.data<int32_t>()) {}

  GK_SHARED_FN void operator()(int64_t column) const {
    const int64_t taken = columns[column];
    order[column] = int32_t(taken);
    for (int k = 0; k < from.offsets; ++k) table[k * from.columns + column] = from.source(k, taken);
  }
};

}  // namespace gridkit
