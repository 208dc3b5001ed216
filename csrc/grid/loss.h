// The gridding loss. GRNet keeps 8 sums at each vertex, one for each corner that it can be, which
// is 8 sums for each cell. So only cells that hold a point count, and no grid is needed.
#pragma once

#include "common/array.h"

namespace gridkit {

constexpr int64_t kPaddingKey = -1, kLostKey = -2;

// For any finite position. A portable binary would call the C library for each floor.
template <class A>
GK_SHARED_FN A cell_of(A position) {
  return within<A>(position, -(1 << 30), 1 << 30) ? A(floor_to_int(position))
                                                  : std::floor(position);
}

template <class A>
struct CellKeys {
  static constexpr int kBits = 21, kReach = 1 << (kBits - 1);

  const A* positions;
  int64_t* keys;

  GK_SHARED_FN void operator()(int64_t point) const {
    int64_t key = 0;
    bool padding = true, inside = true;
    for (int axis = 0; axis < 3; ++axis) {
      const A position = positions[3 * point + axis];
      padding &= position == 0;
      inside &= (position >= -kReach) & (position < kReach);
      key = key << kBits | (inside ? floor_to_int(position) + kReach : 0);
    }
    keys[point] = !inside ? far_key(positions + 3 * point) : padding ? kPaddingKey : key;
  }

 private:
  // The coordinates of a far cell do not fit a key. It gets a hash of 62 bits, below all other
  // keys.
  static GK_SHARED_FN int64_t far_key(const A* position) {
    uint64_t hash = 0;
    for (int axis = 0; axis < 3; ++axis) {
      if (position[axis] - position[axis] != 0) return kLostKey;  // It is not finite.
      hash = scramble(scramble(hash + 1) ^ bit_cast<uint64_t>(double(cell_of(position[axis]))));
    }
    return kLostKey - 1 - int64_t(hash >> 2);
  }
};

// The first entry of each run of equal keys does the work of the whole run.
template <class A>
struct CellDifferences {
  int64_t count, predicted;
  const A* positions;
  const int64_t* keys;
  const int64_t* order;
  A* sums;
  A* slopes;

  GK_SHARED_FN void operator()(int64_t entry) const {
    const int64_t start = entry / count * count, key = keys[entry];
    if (key == kPaddingKey || key == kLostKey) {
      const A value = key == kLostKey ? A(NAN) : 0;
      sums[entry] = value;
      for (int axis = 0; axis < 3; ++axis) slopes[3 * (start + order[entry]) + axis] = value;
    } else if (entry > start && keys[entry - 1] == key) {
      sums[entry] = 0;
    } else {
      int64_t end = entry + 1;
      while (end < start + count && keys[end] == key) ++end;
      compare_cell(start, entry, end);
    }
  }

 private:
  struct Weights {
    A x[2], y[2], z[2];
  };

  GK_SHARED_FN Weights weights_of(int64_t point) const {
    const auto fraction = [](A position) { return position - cell_of(position); };
    const A* at = positions + 3 * point;
    const A x = fraction(at[0]), y = fraction(at[1]), z = fraction(at[2]);
    return {{1 - x, x}, {1 - y, y}, {1 - z, z}};
  }

  // The clouds are summed apart and unfused, so that equal ones differ by exactly 0.
  GK_SHARED_FN void compare_cell(int64_t start, int64_t begin, int64_t end) const {
    double ours[8] = {}, theirs[8] = {};  // A cell may hold millions of points.
    for (int64_t entry = begin; entry < end; ++entry) {
      const Weights w = weights_of(start + order[entry]);
      const bool is_ours = order[entry] < predicted;
      for (int c = 0; c < 8; ++c) {
        const double share = rounded_product(w.x[c >> 2] * w.y[c >> 1 & 1], w.z[c & 1]);
        ours[c] += is_ours ? share : 0, theirs[c] += is_ours ? 0 : share;
      }
    }
    A total = 0, signs[8];
    for (int c = 0; c < 8; ++c) {
      signs[c] = A(int(ours[c] > theirs[c]) - int(ours[c] < theirs[c]));
      total += signs[c] * A(ours[c] - theirs[c]);
    }
    sums[begin] = total;
    for (int64_t entry = begin; entry < end; ++entry) {
      const int64_t point = start + order[entry];
      const Weights w = weights_of(point);
      A dx = 0, dy = 0, dz = 0;
      for (int i = 0; i < 2; ++i) {
        for (int j = 0; j < 2; ++j) {
          dx += (signs[4 + 2 * i + j] - signs[2 * i + j]) * w.y[i] * w.z[j];
          dy += (signs[4 * i + 2 + j] - signs[4 * i + j]) * w.x[i] * w.z[j];
          dz += (signs[4 * i + 2 * j + 1] - signs[4 * i + 2 * j]) * w.x[i] * w.y[j];
        }
      }
      const A side = order[entry] < predicted ? 1 : -1;
      slopes[3 * point] = side * dx, slopes[3 * point + 1] = side * dy;
      slopes[3 * point + 2] = side * dz;
    }
  }
};

}  // namespace gridkit
