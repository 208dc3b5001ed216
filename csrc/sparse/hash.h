// An open-addressing table of sites. A slot holds half of the hash and a row, and a match is
// confirmed against that row's coordinates. So nothing is packed, and no two sites can collide.
#pragma once

#include "common/array.h"

namespace gridkit {

// A batch index and up to four axes.
constexpr int kMaxWidth = 5, kAnyWidth = 0;

// Unused axes are zero. Loops over all of them unroll, which keeps a Cell in registers.
struct Cell {
  int64_t at[kMaxWidth];

  // Linear, so that the hash of a neighbour is one addition away.
  GK_SHARED_FN uint64_t linear_hash() const {
    return uint64_t(at[0]) * 0x9e3779b97f4a7c15u + uint64_t(at[1]) * 0xc2b2ae3d27d4eb4fu +
           uint64_t(at[2]) * 0x8cb92ba72f3d8dd7u + uint64_t(at[3]) * 0xd1342543de82ef95u +
           uint64_t(at[4]) * 0xa0761d6478bd642fu;
  }
};

struct Coords {
  const int32_t* values;
  int64_t rows;
  int width;

  explicit Coords(In coords)
      : values(coords.data<int32_t>()), rows(coords.shape[0]), width(int(coords.shape[1])) {
    require(coords.rank == 2 && within<int64_t>(coords.shape[1], 1, kMaxWidth),
            "coordinates [N, 1 + D] with up to 4 axes");
    require(rows <= INT32_MAX, "fewer than 2^31 sites");
  }

  // The same, with the width as a constant for the compiler, unless that is kAnyWidth.
  template <int Width>
  Coords of_width() const {
    Coords same = *this;
    if (Width != kAnyWidth) same.width = Width;
    return same;
  }

  GK_SHARED_FN Cell cell(int64_t row) const {
    Cell cell;
    for (int axis = 0; axis < kMaxWidth; ++axis) {
      cell.at[axis] = axis < width ? values[row * width + axis] : 0;
    }
    return cell;
  }

  GK_SHARED_FN bool holds(int64_t row, const Cell& cell) const {
    bool same = true;
    for (int axis = 0; axis < kMaxWidth; ++axis) {
      if (axis < width) same &= values[row * width + axis] == cell.at[axis];
    }
    return same;
  }
};

// Calls body with the width of the coordinates as a type, for loops that must know it.
template <int Width = kMaxWidth, class Body>
void with_width(const Coords& coords, const Body& body) {
  if (coords.width == Width) return body(std::integral_constant<int, Width>{});
  if constexpr (Width > 1) with_width<Width - 1>(coords, body);
}

struct SiteTable {
  static constexpr int64_t kEmpty = -1;

  Coords sites;
  int64_t* slots;
  uint64_t mask;

  SiteTable(In coords, Out slots)
      : sites(coords), slots(slots.data<int64_t>()), mask(slots.size() - 1) {
    // A search ends only at an empty slot.
    require(slots.size() > sites.rows && (mask & (mask + 1)) == 0,
            "a power of two of slots, and more than the sites");
  }

  GK_SHARED_FN bool matches(int64_t entry, uint64_t hash, const Cell& cell) const {
    return (uint64_t(entry) ^ hash) >> 32 == 0 && sites.holds(uint32_t(entry), cell);
  }

  // claim(slot, entry) fills the slot if it is empty, and returns what it held. lower(slot, entry)
  // keeps the smaller of the two, so that the first of equal rows wins in any order of insertion.
  template <class Claim, class Lower>
  GK_SHARED_FN void insert(int64_t row, const Claim& claim, const Lower& lower) const {
    const Cell cell = sites.cell(row);
    if (cell.at[0] < 0) return;
    const uint64_t hash = scramble(cell.linear_hash());
    const int64_t entry = int64_t(hash >> 32 << 32 | uint64_t(row));
    for (uint64_t slot = hash & mask;; slot = (slot + 1) & mask) {
      const int64_t held = claim(slots + slot, entry);
      if (held == kEmpty) return;
      if (matches(held, hash, cell)) return lower(slots + slot, entry);
    }
  }

  GK_SHARED_FN int32_t find(const Cell& cell, uint64_t hash) const {
    for (uint64_t slot = hash & mask;; slot = (slot + 1) & mask) {
      const int64_t held = slots[slot];
      if (held == kEmpty || matches(held, hash, cell)) return int32_t(held);
    }
  }

  GK_SHARED_FN int32_t find(const Cell& cell) const {
    return find(cell, scramble(cell.linear_hash()));
  }
};

}  // namespace gridkit
