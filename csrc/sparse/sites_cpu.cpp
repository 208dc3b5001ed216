#include <mutex>

#include "common/pages.h"
#include "common/parallel.h"
#include "sparse/kernels.h"
#include "sparse/sites.h"

namespace gridkit {
namespace {

// Nearly every row is in range, so the loop over them has no branch, and may vectorise. If one is
// not, a second loop finds it: a step writes the same each time.
template <class Step>
void for_each_checked(const Context& context, int64_t count, int64_t cost, const Step& step,
                      Out rejected) {
  std::mutex guard;
  uint64_t first = -1;
  parallel_ranges(context, count, cost, [&](int64_t begin, int64_t end) {
    const Step local = step;
    int wrong = 0;
    GK_INDEPENDENT
    for (int64_t row = begin; row < end; ++row) wrong |= !local(row);
    if (!wrong) return;
    while (begin < end - 1 && local(begin)) ++begin;
    const std::lock_guard<std::mutex> lock(guard);
    first = smaller<uint64_t>(first, begin);
  });
  if (rejected.given()) *rejected.data<int64_t>() = int64_t(first);
}

// Finds the first of equal rows in rounds, with no chain of probes: see "Equal rows" in
// docs/kernels.md. A slot is read only after the same round has written it, so none is cleared.
template <int Width>
class FirstRows {
 public:
  FirstRows(const SiteTable& table, Out first, Out is_first)
      : coords_(table.sites),
        slots_(reinterpret_cast<int32_t*>(table.slots)),
        mask_(table.mask),
        first_(first.data<int32_t>()),
        is_first_(is_first.data<int32_t>()) {}

  void find(const Context& context) const {
    // The open rows of later rounds fit in the half of the table that the slots leave.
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

}  // namespace

void quantize(const Context& context, In points, In sizes, In batch, Out coords, Out rejected) {
  with_float_type(points, [&](auto zero) {
    const Quantize<decltype(zero)> step(points, sizes, batch, coords);
    const auto run = [&](const auto& each) {
      for_each_checked(context, points.shape[0], 8, each, rejected);
    };
    if constexpr (std::is_floating_point_v<decltype(zero)>) {
      if (step.axes == 3 && !batch.given())
        return run([step](int64_t row) { return step(row, 0, 3); });
      if (step.axes == 3) return run([step](int64_t row) { return step(row, step.batch[row], 3); });
    }
    run(step);
  });
}

void mark_reached(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                  Out marks) {
  const MarkReached step{{coords, offsets, stride, shape, rule}, marks.data<int32_t>()};
  for_each(context, marks.size() / 2, 8 * Reach::kGroup, step);
}

void reach_sites(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                 In marks, In ends, Out sites, Out places, Out rejected) {
  const ReachSites step({coords, offsets, stride, shape, rule}, marks, ends, sites, places);
  if (marks.given()) fill_long(step.sites, sites.size(), -1);
  for_each_checked(context, coords.shape[0], 8 * offsets.shape[0], step, rejected);
}

void first_outside(const Context& context, In coords, In low, In high, Out rejected) {
  with_integer_type(coords, [&](auto zero) {
    const Inside<decltype(zero)> step(coords, low, high);
    if (step.width != 4) return for_each_checked(context, coords.shape[0], 4, step, rejected);
    const auto unrolled = [step](int64_t row) { return step(row, 4); };
    for_each_checked(context, coords.shape[0], 1, unrolled, rejected);
  });
}

void first_rows(const Context& context, In coords, Out slots, Out first, Out is_first) {
  const SiteTable table(coords, slots);
  fresh<int64_t>(slots);
  with_width(table.sites, [&](auto width) {
    FirstRows<decltype(width)::value>(table, first, is_first).find(context);
  });
}

void number_sites(const Context& context, In coords, In first, In ends, In places, Out sites,
                  Out firsts, Out rows, Out parents) {
  const NumberSites step(coords, first, ends, places, sites, firsts, rows, parents);
  for_each(context, step.items(), 2, step);
}

}  // namespace gridkit
