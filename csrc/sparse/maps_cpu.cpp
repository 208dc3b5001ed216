#include <algorithm>
#include <mutex>
#include <vector>

#include "common/pages.h"
#include "common/parallel.h"
#include "common/simd.h"
#include "sparse/conv_cpu.h"
#include "sparse/kernels.h"
#include "sparse/maps.h"

namespace gridkit {
namespace {

template <class Step>
void for_each_checked(const Context& context, int64_t count, int64_t cost, const Step& step,
                      Out rejected) {
  std::mutex guard;
  uint64_t first = -1;
  for_each(context, count, cost, [step, &guard, &first](int64_t row) {
    if (step(row)) return;
    const std::lock_guard<std::mutex> lock(guard);
    first = smaller<uint64_t>(first, row);
  });
  *rejected.data<int64_t>() = int64_t(first);
}

// In order and on one thread, so an earlier row is always there first. Calls repeats(row, earlier).
template <class Repeats>
void insert_all(const SiteTable table, const Repeats& repeats) {
  const auto claim = [](int64_t* slot, int64_t entry) {
    const int64_t held = *slot;
    if (held == SiteTable::kEmpty) *slot = entry;
    return held;
  };
  fill_long(table.slots, table.mask + 1, SiteTable::kEmpty);
  for (int64_t row = 0; row < table.sites.rows; ++row) {
    stop_if_interrupted(row);
    if (row + 16 < table.sites.rows) {
      const uint64_t ahead = scramble(table.sites.cell(row + 16).linear_hash());
      __builtin_prefetch(table.slots + (ahead & table.mask));
    }
    table.insert(row, claim, [&](int64_t* slot, int64_t) { repeats(row, int32_t(*slot)); });
  }
}

// Most neighbours do not exist. Two bits of one word for each site rule them out without a branch,
// from a small fraction of the table's memory. Half of the linear hash serves, in twice the lanes.
class Filter {
 public:
  explicit Filter(const SiteTable& table)
      : mask_(uint32_t(table.mask / 4)), words_(size_t(mask_) + 1) {}

  void add(const Coords sites) {
    for (int64_t row = 0; row < sites.rows; ++row) {
      stop_if_interrupted(row);
      const uint32_t hash = mixed(uint32_t(sites.cell(row).linear_hash()));
      words_[word(hash)] |= bits(hash);
    }
  }

  bool may_hold(uint32_t linear) const {
    const uint32_t hash = mixed(linear);
    return (~words_[word(hash)] & bits(hash)) == 0;
  }

 private:
  static uint32_t mixed(uint32_t linear) { return (linear ^ linear >> 16) * 0x9e3779b1u; }
  static uint32_t bits(uint32_t hash) { return 1u << (hash >> 27) | 1u << (hash >> 22 & 31); }
  int32_t word(uint32_t hash) const { return int32_t((hash ^ hash >> 15) & mask_); }

  uint32_t mask_;
  std::vector<uint32_t> words_;
};

// The row that find() will most likely give, or -1. It has no branch, so the cache misses of
// successive calls overlap.
int32_t likely_row(const SiteTable& table, uint64_t hash) {
  int64_t found = SiteTable::kEmpty;
  for (int step = 2; step >= 0; --step) {
    const int64_t held = table.slots[(hash + step) & table.mask];
    found ^= (found ^ held) & -int64_t((uint64_t(held) ^ hash) >> 32 == 0);
  }
  return int32_t(found);
}

constexpr int kColumns = 256;

// Offsets that are left to their mirrors have been cleared.
void find_neighbors(const Neighbors op, const Filter& filter, int64_t begin) {
  const int count = int(smaller<int64_t>(kColumns, op.coarse.rows - begin));
  Cell cells[kColumns];
  uint64_t linear[kColumns], hashes[kColumns];
  uint32_t halves[kColumns];
  int32_t passed[kColumns], columns[kColumns + kCompactionSlack], rows[kColumns + kCompactionSlack];
  for (int c = 0; c < count; ++c) {
    cells[c] = op.window.scaled(op.coarse.cell(begin + c));
    linear[c] = cells[c].linear_hash(), halves[c] = uint32_t(linear[c]);
  }
  for (int k = 0; k < op.window.count; ++k) {
    if (op.is_left_to_its_mirror(k)) continue;
    std::fill_n(op.table + k * op.coarse.rows + begin, count, -1);
    if (op.is_centre(k)) {
      for (int c = 0; c < count; ++c) op.link(k, begin + c, int32_t(begin + c));
      continue;
    }
    const Cell offset = op.window.shifted({}, k);
    const uint64_t step = offset.linear_hash();
    // 0 where the site may exist, and -1 where it does not.
    for (int c = 0; c < count; ++c) passed[c] = filter.may_hold(halves[c] + uint32_t(step)) - 1;
    const int found = keep_present(passed, count, 1, rows, columns);
    for (int at = 0; at < found; ++at) {
      hashes[at] = scramble(linear[columns[at]] + step);
      __builtin_prefetch(op.fine.slots + (hashes[at] & op.fine.mask));
    }
    const int32_t* mirrored = op.table + (op.mirror ? op.mirror[k] * op.coarse.rows : 0);
    for (int at = 0; at < found; ++at) {
      const int64_t row = larger(0, rows[at] = likely_row(op.fine, hashes[at]));
      __builtin_prefetch(op.fine.sites.values + row * op.fine.sites.width);
      if (op.mirror) __builtin_prefetch(mirrored + row, 1);
    }
    for (int at = 0; at < found; ++at) {
      Cell cell = cells[columns[at]];
      for (int axis = 1; axis < kMaxWidth; ++axis) cell.at[axis] += offset.at[axis];
      const bool right = rows[at] >= 0 && op.fine.sites.holds(rows[at], cell);
      op.link(k, begin + columns[at], right ? rows[at] : op.fine.find(cell, hashes[at]));
    }
  }
}

// What InvertColumn does, an offset at a time and without visiting the absent entries.
void invert_columns(const Map& map, int64_t begin, int32_t* inverse) {
  const int count = int(smaller<int64_t>(kColumns, map.columns - begin));
  int32_t sources[kColumns + kCompactionSlack], places[kColumns + kCompactionSlack];
  for (int k = 0; k < map.offsets; ++k) {
    int32_t* row = inverse + int64_t(k) * map.rows;
    const int pairs = collect_pairs(map, k, begin, count, sources, places);
    for (int p = 0; p < pairs; ++p) row[sources[p]] = map.target(begin + places[p]);
  }
}

}  // namespace

bool reads_packed_maps() { return true; }

void quantize(const Context& context, In points, In sizes, In batch, Out coords, Out rejected) {
  with_float_type(points, [&](auto zero) {
    const Quantize<decltype(zero)> step(points, sizes, batch, coords);
    for_each_checked(context, points.shape[0], 8, step, rejected);
  });
}

void mark_reached(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                  Out marks) {
  const MarkReached step{{coords, offsets, stride, shape, rule}, marks.data<int32_t>()};
  for_each(context, marks.size() / 2, 8 * Reach::kGroup, step);
}

void reach_sites(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                 In marks, In ends, Out sites, Out rejected) {
  const ReachSites step({coords, offsets, stride, shape, rule}, marks, ends, sites);
  if (marks.given()) fill_long(step.sites, sites.size(), -1);
  for_each_checked(context, coords.shape[0], 8 * offsets.shape[0], step, rejected);
}

void first_outside(const Context& context, In coords, In low, In high, Out rejected) {
  with_integer_type(coords, [&](auto zero) {
    for_each_checked(context, coords.shape[0], 4, Inside<decltype(zero)>(coords, low, high),
                     rejected);
  });
}

void first_rows(const Context& context, In coords, Out slots, Out first) {
  const SiteTable table(coords, slots);
  int32_t* firsts = first.data<int32_t>();
  for_each(context, first.size(), 1,
           [=](int64_t row) { firsts[row] = table.sites.cell(row).at[0] < 0 ? -1 : int32_t(row); });
  fresh<int64_t>(slots);
  insert_all(table, [=](int64_t row, int32_t earlier) { firsts[row] = earlier; });
}

void neighbor_table(const Context& context, In fine, In coarse, In offsets, In stride, In mirror,
                    Out slots, Out table) {
  const Neighbors op(fine, coarse, offsets, stride, mirror, slots, table);
  fresh<int64_t>(slots), fresh<int32_t>(table);
  Filter filter(op.fine);
  // The first two tasks cannot be divided, so the others clear the mirrored offsets meanwhile.
  parallel_tasks(threads_for(context, table.size()), 2 + op.window.count, [&](int64_t task) {
    if (task == 0) return insert_all(op.fine, [](int64_t, int32_t) {});
    if (task == 1) return filter.add(op.fine.sites);
    const int k = int(task - 2);
    if (op.is_left_to_its_mirror(k)) std::fill_n(op.table + k * op.coarse.rows, op.coarse.rows, -1);
  });
  // Long runs of columns, or threads would write their mirrored entries into each other's lines.
  parallel_ranges(context, ceil_div(op.coarse.rows, kColumns), int64_t(kColumns) * op.window.count,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t at = begin; at < end; ++at)
                      find_neighbors(op, filter, at * kColumns);
                  });
}

void invert_table(const Context& context, In table, In order, Out inverse) {
  const InvertColumn step(table, order, inverse);
  int32_t* entries = fresh<int32_t>(inverse);
  parallel_ranges(context, inverse.size(), 1, [=](int64_t begin, int64_t end) {
    std::fill(entries + begin, entries + end, -1);
  });
  for_each(context, ceil_div(step.map.columns, kColumns), int64_t(kColumns) * step.map.offsets,
           [=](int64_t tile) { invert_columns(step.map, tile * kColumns, entries); });
}

void mark_present(const Context& context, In table, Out marks) {
  for_each(context, marks.size() / 2, MarkPresent(table, marks));
}

void pack_entries(const Context& context, In table, In marks, In ends, Out packed) {
  for_each(context, ends.size() + 1, PackEntries(table, marks, ends, packed));
}

}  // namespace gridkit
