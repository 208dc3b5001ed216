// The steps that check and make sites, each for one item. A step that returns a bool says whether
// its row was in range.
#pragma once

#include "sparse/hash.h"
#include "sparse/map.h"
#include "sparse/window.h"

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
    return (*this)(row, batch != nullptr ? batch[row] : 0, axes);
  }

  // With constant axes, a loop over the rows can vectorise.
  GK_SHARED_FN bool operator()(int64_t row, int64_t item, int axes) const {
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

  // The row's position in the window of `site`, which it has reached at offset k. For `floor`, that
  // window is the cells from 0 to below the stride, with the last axis the fastest.
  GK_SHARED_FN int32_t position(int64_t row, int64_t k, const int32_t* site) const {
    if (rule != Rule::floor) return int32_t(k);
    uint32_t position = 0;
    for (int axis = 0; axis < window.axes; ++axis) {
      const uint32_t given = from.values[row * from.width + 1 + axis], step = window.stride[axis];
      position = position * step + (given - uint32_t(site[1 + axis]) * step);
    }
    return int32_t(position);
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
  int32_t *sites, *places;
  int64_t room;

  ReachSites(const Reach& reach, In marks, In ends, Out sites, Out places)
      : reach(reach),
        marks(marks.data<int32_t>()),
        ends(ends.data<int32_t>()),
        sites(sites.data<int32_t>()),
        places(places.data<int32_t>()),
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
    if (places != nullptr) places[2 * row] = places[2 * row + 1] = -1;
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
      if (places == nullptr || !exists) continue;
      places[2 * row] = int32_t(to), places[2 * row + 1] = reach.position(row, k, out);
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

  GK_SHARED_FN bool operator()(int64_t row) const { return (*this)(row, width); }

  // A caller that passes the width as a constant has the loop unrolled.
  GK_SHARED_FN bool operator()(int64_t row, int width) const {
    bool fine = true;
    for (int axis = 0; axis < width; ++axis) {
      fine &= within<I>(coords[row * width + axis], low[axis], high[axis]);
    }
    return fine;
  }
};

struct FirstRow {
  SiteTable table;
  int32_t *first, *is_first;

  GK_SHARED_FN void operator()(int64_t row) const {
    const Cell cell = table.sites.cell(row);
    const int32_t found = cell.at[0] < 0 ? -1 : table.find(cell);
    first[row] = found, is_first[row] = found == row;
  }
};

// One item for each row of `coords` and of `places`, whichever has more.
struct NumberSites {
  Coords coords;
  const int32_t *first, *ends, *places;
  int32_t* sites;
  int64_t *firsts, *rows;
  int32_t* parents;
  int64_t children;

  NumberSites(In coords, In first, In ends, In places, Out sites, Out firsts, Out rows, Out parents)
      : coords(coords),
        first(first.data<int32_t>()),
        ends(ends.data<int32_t>()),
        places(places.data<int32_t>()),
        sites(sites.data<int32_t>()),
        firsts(firsts.data<int64_t>()),
        rows(rows.data<int64_t>()),
        parents(parents.data<int32_t>()),
        children(places.size() / 2) {}

  int64_t items() const { return larger(coords.rows, children); }

  GK_SHARED_FN int32_t site_of(int64_t row) const {
    return row < 0 || first[row] < 0 ? -1 : ends[first[row]] - 1;
  }

  GK_SHARED_FN void operator()(int64_t row) const {
    if (row < children) {
      parents[2 * row] = site_of(places[2 * row]), parents[2 * row + 1] = places[2 * row + 1];
    }
    if (row >= coords.rows) return;
    const int64_t site = site_of(row);
    if (rows != nullptr) rows[row] = site;
    if (first[row] != row) return;
    if (firsts != nullptr) firsts[site] = row;
    for (int axis = 0; axis < kMaxWidth; ++axis) {
      if (axis < coords.width)
        sites[site * coords.width + axis] = coords.values[row * coords.width + axis];
    }
  }
};

}  // namespace gridkit
