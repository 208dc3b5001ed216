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

  GK_SHARED_FN static constexpr int name_bits() { return 32; }

  GK_SHARED_FN bool is_site(int64_t row) const { return values[row * width] >= 0; }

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

// A power of two, and more than `room` times the sites.
inline int64_t slots_for(int64_t sites, double room) {
  int64_t slots = 2;
  while (slots <= sites * room) slots *= 2;
  return slots;
}

// `Sites` names each site by a number of `name_bits()` bits. The rest of a slot is of its hash.
template <class Sites>
struct HashTable {
  static constexpr int64_t kEmpty = -1;

  Sites sites;
  int64_t* slots;
  uint64_t mask;

  // A search ends only at an empty slot, so `count` must come from slots_for.
  HashTable(const Sites& sites, int64_t* slots, int64_t count)
      : sites(sites), slots(slots), mask(count - 1) {}

  GK_SHARED_FN uint64_t name_mask() const { return (uint64_t(1) << sites.name_bits()) - 1; }

  GK_SHARED_FN bool matches(int64_t entry, uint64_t hash, const Cell& cell) const {
    return (uint64_t(entry) ^ hash) <= name_mask() && sites.holds(entry & name_mask(), cell);
  }

  // claim(slot, entry) fills the slot if it is empty, and returns what it held. lower(slot, entry)
  // keeps the smaller of the two, so that the first of equal sites wins in any order of insertion.
  template <class Claim, class Lower>
  GK_SHARED_FN void insert(int64_t name, const Claim& claim, const Lower& lower) const {
    const Cell cell = sites.cell(name);
    if (cell.at[0] < 0) return;
    const uint64_t hash = scramble(cell.linear_hash());
    const int64_t entry = int64_t((hash & ~name_mask()) | uint64_t(name));
    for (uint64_t slot = hash & mask;; slot = (slot + 1) & mask) {
      const int64_t held = claim(slots + slot, entry);
      if (held == kEmpty) return;
      if (matches(held, hash, cell)) return lower(slots + slot, entry);
    }
  }

  // The first name of that site, or -1.
  GK_SHARED_FN int64_t find(const Cell& cell, uint64_t hash) const {
    for (uint64_t slot = hash & mask;; slot = (slot + 1) & mask) {
      const int64_t held = slots[slot];
      if (held == kEmpty) return -1;
      if (matches(held, hash, cell)) return held & name_mask();
    }
  }

  GK_SHARED_FN int64_t find(const Cell& cell) const {
    return find(cell, scramble(cell.linear_hash()));
  }
};

// Its names are rows.
using SiteTable = HashTable<Coords>;

}  // namespace gridkit
