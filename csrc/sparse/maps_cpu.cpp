#include <algorithm>
#include <mutex>
#include <vector>

#include "common/pages.h"
#include "common/parallel.h"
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

template <class T>
void clear(const Context& context, Out array) {
  T* data = fresh<T>(array);
  parallel_ranges(context, array.size(), 1,
                  [=](int64_t begin, int64_t end) { std::fill(data + begin, data + end, T(-1)); });
}

// In order and on one thread, so an earlier row is always there first.
void insert_all(const SiteTable table) {
  const auto claim = [](int64_t* slot, int64_t entry) {
    const int64_t held = *slot;
    if (held == SiteTable::kEmpty) *slot = entry;
    return held;
  };
  for (int64_t row = 0; row < table.sites.rows; ++row) {
    if (row + 16 < table.sites.rows) {
      const uint64_t ahead = scramble(table.sites.cell(row + 16).linear_hash());
      __builtin_prefetch(table.slots + (ahead & table.mask));
    }
    table.insert(row, claim, [](int64_t*, int64_t) {});
  }
}

// Most neighbours do not exist. One bit for each hash rules them out without a branch, from a
// small fraction of the table's memory.
class Filter {
 public:
  explicit Filter(const SiteTable& table)
      : mask_(smaller<uint64_t>(table.mask * 8 + 7, UINT32_MAX)), words_(mask_ / 64 + 1) {
    for (int64_t row = 0; row < table.sites.rows; ++row) {
      const uint64_t bit = scramble(table.sites.cell(row).linear_hash()) >> 32 & mask_;
      words_[bit / 64] |= uint64_t(1) << bit % 64;
    }
  }

  bool may_hold(uint64_t hash) const {
    const uint64_t bit = hash >> 32 & mask_;
    return words_[bit / 64] >> bit % 64 & 1;
  }

 private:
  uint64_t mask_;
  std::vector<uint64_t> words_;
};

constexpr int kColumns = 256;

void find_neighbors(const Neighbors op, const Filter& filter, int64_t begin) {
  const int count = int(smaller<int64_t>(kColumns, op.coarse.rows - begin));
  Cell cells[kColumns];
  uint64_t linear[kColumns], hashes[kColumns];
  int candidates[kColumns + 1];
  for (int c = 0; c < count; ++c) {
    cells[c] = op.window.scaled(op.coarse.cell(begin + c));
    linear[c] = cells[c].linear_hash();
  }
  for (int k = 0; k < op.window.count; ++k) {
    if (op.is_left_to_its_mirror(k)) continue;
    if (op.is_centre(k)) {
      for (int c = 0; c < count; ++c) op.link(k, begin + c, int32_t(begin + c));
      continue;
    }
    const Cell offset = op.window.shifted({}, k);
    const uint64_t step = offset.linear_hash();
    for (int c = 0; c < count; ++c) hashes[c] = scramble(linear[c] + step);
    int found = 0;
    for (int c = 0; c < count; ++c) candidates[found] = c, found += filter.may_hold(hashes[c]);
    for (int at = 0; at < found; ++at) {
      __builtin_prefetch(op.fine.slots + (hashes[candidates[at]] & op.fine.mask));
    }
    for (int at = 0; at < found; ++at) {
      const int c = candidates[at];
      Cell cell = cells[c];
      for (int axis = 1; axis < kMaxWidth; ++axis) cell.at[axis] += offset.at[axis];
      op.link(k, begin + c, op.fine.find(cell, hashes[c]));
    }
  }
}

}  // namespace

void quantize(const Context& context, In points, In sizes, In batch, Out coords, Out rejected) {
  with_float_type(points, [&](auto zero) {
    const Quantize<decltype(zero)> step(points, sizes, batch, coords);
    for_each_checked(context, points.shape[0], 8, step, rejected);
  });
}

void reach_sites(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                 Out sites, Out rejected) {
  const ReachSites step(coords, offsets, stride, shape, rule, sites);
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
  clear<int64_t>(context, slots);
  insert_all(table);
  for_each(context, first.size(), 8, FirstRow{table, first.data<int32_t>()});
}

void neighbor_table(const Context& context, In fine, In coarse, In offsets, In stride, In mirror,
                    Out slots, Out table) {
  const Neighbors op(fine, coarse, offsets, stride, mirror, slots, table);
  clear<int64_t>(context, slots);
  clear<int32_t>(context, table);
  insert_all(op.fine);
  const Filter filter(op.fine);
  parallel_tasks(threads_for(context, table.size()), ceil_div(op.coarse.rows, kColumns),
                 [&](int64_t task) { find_neighbors(op, filter, task * kColumns); });
}

void invert_table(const Context& context, In table, In order, Out inverse) {
  const InvertColumn step{{table, order}, inverse.data<int32_t>(), inverse.shape[1]};
  clear<int32_t>(context, inverse);
  for_each(context, step.map.columns, step.map.offsets, step);
}

void column_keys(const Context& context, In table, Out keys) {
  with_integer_type(keys, [&](auto zero) {
    using Key = decltype(zero);
    for_each(context, keys.size(), table.shape[0], ColumnKey<Key>{{table, {}}, keys.data<Key>()});
  });
}

void mark_present(const Context& context, In table, Out marks) {
  for_each(context, marks.size() / 2, MarkPresent{{table, {}}, marks.data<int32_t>()});
}

void pack_entries(const Context& context, In table, In marks, In ends, Out packed) {
  for_each(context, ends.size() + 1, PackEntries(table, marks, ends, packed));
}

void reorder_columns(const Context& context, In table, In columns, Out ordered, Out order) {
  for_each(context, order.size(), table.shape[0], ReorderColumn(table, columns, ordered, order));
}

}  // namespace gridkit
