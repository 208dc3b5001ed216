// For each row of coordinates, the first row that is equal to it.
#pragma once

#include "common/pages.h"
#include "common/parallel.h"
#include "common/workspace.h"
#include "sparse/hash.h"

namespace gridkit {

// Finds the first of equal rows in rounds, with no chain of probes: see "Equal rows" in
// docs/kernels.md. A slot is read only after the same round has written it, so none is cleared.
template <int Width>
class FirstRows {
 public:
  FirstRows(const Coords& coords, int32_t* slots, int64_t count, int32_t* first, int32_t* is_first)
      : coords_(coords), slots_(slots), mask_(count - 1), first_(first), is_first_(is_first) {}

  void find(const Context& context) const {
    // The open rows of later rounds are listed after the slots.
    int32_t* open = slots_ + mask_ + 1;
    int64_t count = round(context, coords_.rows, 0, [](int64_t at) { return at; }, open);
    for (uint64_t seed = 1; count > 0; ++seed) {
      count = round(context, count, seed, [open](int64_t at) { return open[at]; }, open);
    }
  }

 private:
  static constexpr int32_t kOpen = -2;

  const int32_t* site(int64_t row) const { return coords_.values + row * Width; }

  // Each round mixes the coordinates in a way of its own, so that no two sites keep colliding.
  static uint64_t hash(const int32_t* site, uint64_t seed) {
    uint64_t hash = seed;
    for (int axis = 0; axis < Width; axis += 2) {
      uint64_t two = 0;
      memcpy(&two, site + axis, smaller(2, Width - axis) * sizeof *site);
      hash = scramble(hash ^ two) + seed;
    }
    return hash;
  }

  // Lists in `open` the rows that lost their slot to another site, and returns their number.
  template <class RowAt>
  int64_t round(const Context& context, int64_t count, uint64_t seed, const RowAt row_at,
                int32_t* open) const {
    const FirstRows self = *this;
    uint64_t mask = mask_;
    // Fewer rows need fewer slots, which stay in cache.
    while (mask / 16 > uint64_t(count)) mask /= 2;
    // Until a row is settled, `is_first` holds its slot.
    uint32_t* slot_of = reinterpret_cast<uint32_t*>(is_first_);
    for_each(context, count, 2, [=](int64_t at) {
      slot_of[row_at(at)] = uint32_t(hash(self.site(row_at(at)), seed) & mask);
    });
    // Backwards, so that the first row stays.
    for (int64_t at = count - 1; at >= 0; --at) {
      stop_if_interrupted(at);
      self.slots_[slot_of[row_at(at)]] = int32_t(row_at(at));
    }
    for_each(context, count, 2, [=](int64_t at) {
      const int64_t row = row_at(at), winner = self.slots_[slot_of[row]];
      const bool same = memcmp(self.site(winner), self.site(row), Width * sizeof(int32_t)) == 0;
      // Masks, as a branch would often wait for a cache miss only to be mispredicted.
      const int32_t if_same = -int32_t(same), if_no_site = -int32_t(self.site(row)[0] < 0);
      const int32_t found = (int32_t(winner) & if_same) | (kOpen & ~if_same) | if_no_site;
      self.first_[row] = found, self.is_first_[row] = found == row;
    });
    int64_t left = 0;
    for (int64_t at = 0; at < count; ++at) {
      stop_if_interrupted(at);
      const int32_t row = open[left] = int32_t(row_at(at));
      left += self.first_[row] == kOpen;
    }
    return left;
  }

  Coords coords_;
  int32_t* slots_;
  uint64_t mask_;
  int32_t *first_, *is_first_;
};

struct EqualRows {
  int32_t* first;     // -1 for a negative batch index.
  int32_t* is_first;  // 1 where that is the row itself, and else 0.

  EqualRows(const Context& context, const Coords& coords) {
    const int64_t count = slots_for(coords.rows, 2);
    int32_t* slots;
    Workspace workspace;
    workspace.reserve(slots, count + coords.rows);
    workspace.reserve(first, coords.rows);
    workspace.reserve(is_first, coords.rows);
    fresh<uint8_t>(workspace.allocate(context));
    with_width(coords, [&](auto width) {
      FirstRows<decltype(width)::value>(coords, slots, count, first, is_first).find(context);
    });
  }
};

}  // namespace gridkit
