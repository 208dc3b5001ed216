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
        axes(int(points.shape[1])) {
    require(sizes.rank == 1 && points.has_shape({kAny, sizes.size()}), "points [N, D] and D sizes");
    require(!batch.given() || batch.has_shape({points.shape[0]}), "a batch index for each point");
  }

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

  Window(In offsets, In stride, int axes)
      : offsets(offsets.data<int32_t>()),
        stride(stride.data<int32_t>()),
        count(int(offsets.shape[0])),
        axes(axes) {
    require(offsets.has_shape({kAny, axes}) && stride.has_shape({axes}),
            "offsets [K, D] and a stride [D] for coordinates [N, 1 + D]");
    require(within<int64_t>(offsets.shape[0], 1, kMaxOffsets), "1 to 2^30 offsets");
  }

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

// The site that each row leads to at each offset.
struct Reach {
  static constexpr int kGroup = Mark::kColumns;

  Coords from;
  Window window;
  const int32_t* shape;
  Rule rule;

  Reach(In coords, In offsets, In stride, In shape, int rule)
      : from(coords),
        window(offsets, stride, from.width - 1),
        shape(shape.data<int32_t>()),
        rule(Rule(rule)) {
    require(!shape.given() || shape.has_shape({window.axes}), "a shape with a side for each axis");
    require(within(rule, int(Rule::floor), int(Rule::generate)), "a rule from 0 to 2");
  }

  GK_SHARED_FN int64_t groups() const { return ceil_div(from.rows, kGroup); }

  // Sets `at` to the site's coordinate on one axis, and returns whether that allows it to exist.
  GK_SHARED_FN bool along(int axis, int64_t row, int64_t k, int64_t& at) const {
    const int32_t given = from.values[row * from.width + 1 + axis];
    const int32_t step = window.stride[axis], offset = window.offsets[k * window.axes + axis];
    bool exists = true;
    if (rule == Rule::generate) {
      at = int64_t(given) * step + offset;
    } else {
      // It wraps only for coordinates that no sparse tensor can have.
      const int32_t moved = int32_t(int64_t(given) - offset), rest = moved % step;
      at = moved / step - (rest < 0);
      exists = rule == Rule::floor || rest == 0;
    }
    return exists && (shape == nullptr || (at >= 0 && at < shape[axis]));
  }
};

// A mark is for 32 rows at one offset: a bit for each whose site exists, and their number.
struct MarkReached {
  Reach reach;
  int32_t* marks;

  GK_SHARED_FN void operator()(int64_t mark) const {
    const int64_t k = mark / reach.groups(), first = (mark - k * reach.groups()) * Reach::kGroup;
    const int count = int(smaller<int64_t>(Reach::kGroup, reach.from.rows - first));
    uint32_t present = 0;
    for (int r = 0; r < count; ++r) {
      bool exists = true;
      int64_t at;
      for (int axis = 0; axis < reach.window.axes; ++axis) {
        exists &= reach.along(axis, first + r, k, at);
      }
      present |= uint32_t(exists) << r;
    }
    marks[2 * mark] = int32_t(present), marks[2 * mark + 1] = count_bits(present);
  }
};

// With marks, the sites have been set to -1.
struct ReachSites {
  Reach reach;
  const int32_t *marks, *ends;
  int32_t* sites;
  int64_t room;

  ReachSites(const Reach& reach, In marks, In ends, Out sites)
      : reach(reach),
        marks(marks.data<int32_t>()),
        ends(ends.data<int32_t>()),
        sites(sites.data<int32_t>()),
        room(sites.shape[0]) {}

  // Where the site goes, or -1. Those of one offset come before those of the next.
  GK_SHARED_FN int64_t place(int64_t row, int64_t k) const {
    if (marks == nullptr) return k * reach.from.rows + row;
    const int64_t mark = k * reach.groups() + row / Reach::kGroup;
    const uint32_t from_here_on = uint32_t(marks[2 * mark]) >> row % Reach::kGroup;
    return from_here_on & 1 ? int64_t(ends[mark]) - count_bits(from_here_on) : -1;
  }

  GK_SHARED_FN bool operator()(int64_t row) const {
    const Coords from = reach.from;
    bool fine = true;
    for (int64_t k = 0; k < reach.window.count; ++k) {
      const int64_t to = place(row, k);
      if (!is_index(to, room)) continue;
      int32_t* out = sites + to * from.width;
      bool exists = true, fits = true;
      for (int axis = 0; axis < reach.window.axes; ++axis) {
        int64_t at;
        exists &= reach.along(axis, row, k, at);
        fits &= within(at, -kCoordinateLimit, kCoordinateLimit);
        out[axis + 1] = int32_t(at);
      }
      out[0] = exists ? from.values[row * from.width] : -1;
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
        width(int(coords.shape[1])) {
    require(
        coords.rank == 2 && low.has_shape({coords.shape[1]}) && high.has_shape({coords.shape[1]}),
        "coordinates [N, 1 + D] and bounds for each of their columns");
  }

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
        window(offsets, stride, this->coarse.width - 1),
        mirror(mirror.data<int32_t>()),
        table(table.data<int32_t>()) {
    require(fine.shape[1] == coarse.shape[1], "two levels with the same number of axes");
    require(
        !mirror.given() || (mirror.has_shape({window.count}) && fine.shape[0] == coarse.shape[0]),
        "a mirror only between the same sites, with an entry for each offset");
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
    link(k, column, is_centre(k) ? int32_t(column) : fine.find(wanted(k, column)));
  }
};

// The inverse has been set to -1.
struct InvertColumn {
  Map map;
  int32_t* inverse;

  InvertColumn(In table, In order, Out inverse)
      : map(table, order, inverse.shape[1]), inverse(inverse.data<int32_t>()) {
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

}  // namespace gridkit
