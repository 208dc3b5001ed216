#include <algorithm>
#include <numeric>
#include <vector>

#include "common/pages.h"
#include "common/parallel.h"
#include "common/simd.h"
#include "sparse/conv_cpu.h"
#include "sparse/kernels.h"
#include "sparse/maps.h"
#include "sparse/schedule.h"

namespace gridkit {
namespace {

// In order and on one thread, so an earlier row is always there first.
template <int Width>
void insert_all(SiteTable table) {
  table.sites = table.sites.of_width<Width>();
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
    table.insert(row, claim, [](int64_t*, int64_t) {});
  }
}

// Most neighbours do not exist. Two bits of one word for each site rule them out without a branch,
// from a small fraction of the table's memory. Half of the linear hash serves, in twice the lanes.
class Filter {
 public:
  explicit Filter(const SiteTable& table)
      : mask_(uint32_t(table.mask / 4)), words_(size_t(mask_) + 1) {}

  template <int Width>
  void add(const Coords given) {
    const Coords sites = given.of_width<Width>();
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
template <int Width>
void find_neighbors(const Neighbors& given, const Filter& filter, int64_t begin) {
  Neighbors op = given;
  op.fine.sites = op.fine.sites.of_width<Width>(), op.coarse = op.coarse.of_width<Width>();
  op.window.axes = op.coarse.width - 1;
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
      for (int64_t row = begin; row < begin + count; ++row) {
        if (op.coarse.is_site(row)) op.link(k, row, int32_t(row));
      }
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
      op.link(k, begin + columns[at], right ? rows[at] : int32_t(op.fine.find(cell, hashes[at])));
    }
  }
}

template <int Width>
void search(const Context& context, const Neighbors& op) {
  Filter filter(op.fine);
  // The first two tasks cannot be divided, so the others clear the mirrored offsets meanwhile.
  parallel_tasks(threads_for(context, op.coarse.rows * op.window.count), 2 + op.window.count,
                 [&](int64_t task) {
                   if (task == 0) return insert_all<Width>(op.fine);
                   if (task == 1) return filter.add<Width>(op.fine.sites);
                   const int k = int(task - 2);
                   if (op.is_left_to_its_mirror(k))
                     std::fill_n(op.table + k * op.coarse.rows, op.coarse.rows, -1);
                 });
  // Long runs of columns, or threads would write their mirrored entries into each other's lines.
  parallel_ranges(context, ceil_div(op.coarse.rows, kColumns), int64_t(kColumns) * op.window.count,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t at = begin; at < end; ++at)
                      find_neighbors<Width>(op, filter, at * kColumns);
                  });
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

// What PackEntries does. A whole vector of entries is written at once, without a branch, as long as
// later marks of this range will overwrite the excess.
void pack_marks(const PackEntries op, int64_t begin, int64_t end) {
  int64_t mark = begin;
#ifdef __AVX512F__
  for (const int64_t stop = op.start(end); mark < end && op.start(mark) + Mark::kColumns <= stop;
       ++mark) {
    const uint32_t present = op.packed[2 * mark] = op.marked.marks[2 * mark];
    int32_t* to = op.packed + (op.packed[2 * mark + 1] = int32_t(op.start(mark)));
    int count;
    const int32_t* from = op.marked.entries(mark, count);
    for (int half = 0; half < Mark::kColumns; half += 16) {
      const __mmask16 bits = __mmask16(present >> half);
      const __m512i entries = _mm512_maskz_loadu_epi32(bits, from + half);
      _mm512_storeu_si512(to, _mm512_mask_compress_epi32(entries, bits, entries));
      to += count_bits(bits);
    }
  }
#endif
  for (; mark < end; ++mark) op(mark);
}

// Makes the room that was reserved, and returns where the entries go.
int32_t* begin_map(const Context& context, Workspace& workspace, const NewMap& map) {
  fresh<uint8_t>(workspace.allocate(context));
  fresh<int32_t>(map.table());
  if (int32_t* order = map.plain_order()) std::iota(order, order + map.table().shape[1], 0);
  return map.entries();
}

void clear_table(const Context& context, const NewMap& map) {
  int32_t* entries = map.entries();
  parallel_ranges(context, map.table().size(), 1, [=](int64_t begin, int64_t end) {
    std::fill(entries + begin, entries + end, -1);
  });
}

}  // namespace

bool reads_packed_maps() { return true; }

void neighbor_map(const Context& context, In fine, In coarse, Ints offsets, Ints stride,
                  Ints mirror, bool sorts, Out table, Out order) {
  Neighbors op(fine, coarse, offsets, stride, mirror);
  Workspace workspace;
  workspace.reserve(op.fine.slots, op.fine.mask + 1);
  NewMap map(context, workspace, sorts, table, order);
  op.table = begin_map(context, workspace, map);
  // Three axes are worth code of their own, which is a tenth faster.
  op.coarse.width == 4 ? search<4>(context, op) : search<kAnyWidth>(context, op);
  map.finish(context);
}

void parent_map(const Context& context, In parents, Ints offset_of, int64_t coarse_rows,
                bool upwards, bool sorts, Out table, Out order) {
  Parents rows(parents, offset_of, coarse_rows);
  Workspace workspace;
  NewMap map(context, workspace, sorts, table, order);
  rows.table = begin_map(context, workspace, map);
  clear_table(context, map);
  if (upwards) {
    // ListParent would write a line of every offset at once.
    for_each(context, rows.fine_rows, 2, [rows](int64_t row) {
      const int32_t k = rows.offset(row);
      if (is_index(k, rows.offsets)) rows.table[k * rows.fine_rows + row] = rows.parent(row);
    });
  } else {
    for_each(context, rows.fine_rows, 2, ListChild{rows});
  }
  map.finish(context);
}

void inverse_map(const Context& context, In given_table, In given_order, bool sorts, Out table,
                 Out order) {
  InvertColumn step(given_table, given_order, table);
  Workspace workspace;
  NewMap map(context, workspace, sorts, table, order);
  step.inverse = begin_map(context, workspace, map);
  clear_table(context, map);
  for_each(context, ceil_div(step.map.columns, kColumns), int64_t(kColumns) * step.map.offsets,
           [=](int64_t tile) { invert_columns(step.map, tile * kColumns, step.inverse); });
  map.finish(context);
}

void mark_present(const Context& context, In table, Out marks) {
  for_each(context, marks.size() / 2, MarkPresent(table, marks));
}

void pack_entries(const Context& context, In table, In marks, In ends, Out packed) {
  const PackEntries step(table, marks, ends, packed);
  parallel_ranges(context, step.marks, 16,
                  [&](int64_t begin, int64_t end) { pack_marks(step, begin, end); });
  step(step.marks);
}

}  // namespace gridkit

#include "sparse/corner_kernels.h"
