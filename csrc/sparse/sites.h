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
  A sizes[kMaxWidth - 1] = {};
  const int64_t* batch;
  int32_t* coords;
  int axes;

  Quantize(In points, Reals sizes, In batch, Out coords)
      : points(points.data<T>()),
        batch(batch.data<int64_t>()),
        coords(coords.data<int32_t>()),
        axes(int(points.shape[1])) {
    require(points.has_shape({kAny, int64_t(sizes.size())}) && axes < kMaxWidth,
            "points [N, D] and D sizes, up to 4");
    for (int axis = 0; axis < axes; ++axis) this->sizes[axis] = A(sizes[axis]);
    require(!batch.given() || batch.has_shape({points.shape[0]}), "a batch index for each point");
  }

  GK_SHARED_FN bool operator()(int64_t row) const {
    return (*this)(row, batch != nullptr ? batch[row] : 0, axes);
  }

  // With constant axes, a loop over the rows can vectorise.
  GK_SHARED_FN bool operator()(int64_t row, int64_t item, int axes) const {
    bool fine = within<int64_t>(item, 0, kCoordinateLimit);
    coords[row * (axes + 1)] = fine ? int32_t(item) : 0;
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis >= axes) continue;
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

// The site that each row leads to at each offset. A hash table names it `k * 2^32 + row`.
struct Reach {
  static constexpr int kGroup = Mark::kColumns;

  Coords from;
  Window window;
  Rule rule;
  bool has_shape;
  int32_t shape[kMaxWidth - 1] = {};
  int offset_bits = 0;

  Reach(In coords, Ints offsets, Ints stride, Ints shape, int rule)
      : from(coords),
        window(offsets, stride, from.width - 1),
        rule(Rule(rule)),
        has_shape(!shape.empty()) {
    require(!has_shape || int(shape.size()) == window.axes, "a shape with a side for each axis");
    require(within(rule, int(Rule::floor), int(Rule::generate)), "a rule from 0 to 2");
    for (size_t axis = 0; axis < shape.size(); ++axis) this->shape[axis] = shape[axis];
    while (window.count > 1 << offset_bits) ++offset_bits;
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
      const int32_t moved = int32_t(int64_t(given) - offset), shift = window.shift[axis];
      // A division takes a GPU as long as all the rest.
      at = shift >= 0 ? moved >> shift : moved / step - (moved % step < 0);
      exists = rule == Rule::floor || at * step == moved;
    }
    return exists && (!has_shape || (at >= 0 && at < shape[axis]));
  }

  // The row's position in the window of the site that it reaches at offset k. For `floor`, that
  // window is the cells from 0 to below the stride, with the last axis the fastest.
  GK_SHARED_FN int32_t position(int64_t row, int64_t k, const Cell& site) const {
    if (rule != Rule::floor) return int32_t(k);
    uint32_t position = 0;
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis >= window.axes) continue;
      const uint32_t given = from.values[row * from.width + 1 + axis], step = window.stride[axis];
      position = position * step + (given - uint32_t(site.at[1 + axis]) * step);
    }
    return int32_t(position);
  }

  // With a batch index of -1 if it does not exist. `fits` says whether it is in range.
  GK_SHARED_FN Cell site(int64_t row, int64_t k, bool& fits) const {
    Cell site{};
    bool exists = from.is_site(row), is_near = true;
    for (int axis = 0; axis < kMaxWidth - 1; ++axis) {
      if (axis >= window.axes) continue;
      int64_t at;
      exists &= along(axis, row, k, at);
      is_near &= within(at, -kCoordinateLimit, kCoordinateLimit);
      site.at[1 + axis] = int32_t(at);
    }
    site.at[0] = exists ? from.values[row * from.width] : -1;
    fits = is_near || !exists;
    return site;
  }

  GK_SHARED_FN int name_bits() const { return 32 + offset_bits; }

  GK_SHARED_FN Cell cell(int64_t name) const {
    bool fits;
    return site(uint32_t(name), name >> 32, fits);
  }

  GK_SHARED_FN bool holds(int64_t name, const Cell& wanted) const {
    const Cell own = cell(name);
    bool same = true;
    for (int axis = 0; axis < kMaxWidth; ++axis) same &= own.at[axis] == wanted.at[axis];
    return same;
  }
};

// The outputs of find_sites.
struct FoundSites {
  int32_t *sites, *parents;
  int64_t *rows, *firsts, *verdict;
  int64_t room;
  int width;

  FoundSites(const Reach& reach, int64_t each, Out sites, Out parents, Out rows, Out firsts,
             Out verdict)
      : sites(sites.data<int32_t>()),
        parents(parents.data<int32_t>()),
        rows(rows.data<int64_t>()),
        firsts(firsts.data<int64_t>()),
        verdict(verdict.data<int64_t>()),
        room(sites.shape[0]),
        width(reach.from.width) {
    require(within<int64_t>(each, 1, reach.window.count) && each * reach.from.rows <= INT32_MAX,
            "1 to K sites for each row, and fewer than 2^31 in all");
    require(each == 1 || !parents.given(), "one site for each row that has a parent");
    require(reach.window.count == 1 || !(rows.given() || firsts.given()),
            "one offset for the rows' sites and the sites' first rows");
  }

  // Those beyond the room are only counted.
  GK_SHARED_FN void add(int64_t number, const Cell& site, int64_t row) const {
    if (number >= room) return;
    if (firsts != nullptr) firsts[number] = row;
    for (int axis = 0; axis < kMaxWidth; ++axis) {
      if (axis < width) sites[number * width + axis] = int32_t(site.at[axis]);
    }
  }
};

// Whether a row is within bounds. It is also copied as int32, if there is room for that.
template <class I>
struct Inside {
  const I* coords;
  int32_t* copy;
  int32_t low[kMaxWidth] = {}, high[kMaxWidth] = {};
  int width;

  Inside(In coords, Ints low, Ints high, Out copy)
      : coords(coords.data<I>()), copy(copy.data<int32_t>()), width(int(coords.shape[1])) {
    require(coords.has_shape({kAny, int64_t(low.size())}) && low.size() == high.size() &&
                low.size() <= kMaxWidth,
            "coordinates [N, 1 + D] and bounds for each of their columns");
    for (int axis = 0; axis < width; ++axis) {
      this->low[axis] = low[axis], this->high[axis] = high[axis];
    }
  }

  GK_SHARED_FN bool operator()(int64_t row) const { return (*this)(row, width, copy != nullptr); }

  // A caller that passes constants gets a loop that can vectorise.
  GK_SHARED_FN bool operator()(int64_t row, int width, bool copies) const {
    bool fine = true;
    for (int axis = 0; axis < kMaxWidth; ++axis) {
      if (axis >= width) continue;
      const I value = coords[row * width + axis];
      fine &= within<I>(value, low[axis], high[axis]);
      if (copies) copy[row * width + axis] = int32_t(value);
    }
    return fine;
  }
};

// The bounds of cells that are at most `limit` from the origin.
inline Inside<int32_t> near_the_origin(In coords, int last_item, int limit) {
  std::vector<int32_t> low(coords.shape[1], -limit), high(coords.shape[1], limit);
  low[0] = 0, high[0] = last_item;
  return {coords, low, high, {}};
}

}  // namespace gridkit
