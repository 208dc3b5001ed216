#include "common/device.h"
#include "sparse/kernels.h"
#include "sparse/maps.h"
#include "sparse/sites.h"

namespace gridkit {
namespace {

template <class Step>
__global__ void each_checked_kernel(Step step, int64_t count, int64_t* rejected) {
  for (int64_t row = first_item(); row < count; row += item_step()) {
    if (!step(row) && rejected != nullptr) atomic_min_index(rejected, row);
  }
}

template <class T>
void clear(const Context& context, Out array) {
  fill_bytes(context, array.data<T>(), 0xff, array.size() * sizeof(T));
}

template <class Step>
void for_each_checked(const Context& context, int64_t count, const Step& step, Out rejected) {
  clear<int64_t>(context, rejected);
  launch_over(context, count, each_checked_kernel<Step>, step, count, rejected.data<int64_t>());
}

__global__ void insert_kernel(SiteTable table) {
  const auto claim = [](int64_t* slot, int64_t entry) {
    return atomic_compare_swap(slot, SiteTable::kEmpty, entry);
  };
  const auto lower = [](int64_t* slot, int64_t entry) { atomic_min_index(slot, entry); };
  for (int64_t row = first_item(); row < table.sites.rows; row += item_step()) {
    table.insert(row, claim, lower);
  }
}

void insert_all(const Context& context, const SiteTable& table, Out slots) {
  clear<int64_t>(context, slots);
  launch_over(context, table.sites.rows, insert_kernel, table);
}

}  // namespace

bool reads_packed_maps() { return false; }

void quantize(const Context& context, In points, In sizes, In batch, Out coords, Out rejected) {
  with_float_type(points, [&](auto zero) {
    const Quantize<decltype(zero)> step(points, sizes, batch, coords);
    for_each_checked(context, points.shape[0], step, rejected);
  });
}

void mark_reached(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                  Out marks) {
  const MarkReached step{{coords, offsets, stride, shape, rule}, marks.data<int32_t>()};
  for_each(context, marks.size() / 2, step);
}

void reach_sites(const Context& context, In coords, In offsets, In stride, In shape, int rule,
                 In marks, In ends, Out sites, Out places, Out rejected) {
  const ReachSites step({coords, offsets, stride, shape, rule}, marks, ends, sites, places);
  if (marks.given()) clear<int32_t>(context, sites);
  for_each_checked(context, coords.shape[0], step, rejected);
}

void first_outside(const Context& context, In coords, In low, In high, Out rejected) {
  with_integer_type(coords, [&](auto zero) {
    for_each_checked(context, coords.shape[0], Inside<decltype(zero)>(coords, low, high), rejected);
  });
}

void first_rows(const Context& context, In coords, Out slots, Out first, Out is_first) {
  const SiteTable table(coords, slots);
  insert_all(context, table, slots);
  for_each(context, first.size(), FirstRow{table, first.data<int32_t>(), is_first.data<int32_t>()});
}

void number_sites(const Context& context, In coords, In first, In ends, In places, Out sites,
                  Out firsts, Out rows, Out parents) {
  const NumberSites step(coords, first, ends, places, sites, firsts, rows, parents);
  for_each(context, step.items(), step);
}

void neighbor_table(const Context& context, In fine, In coarse, In offsets, In stride, In mirror,
                    Out slots, Out table) {
  const Neighbors step(fine, coarse, offsets, stride, mirror, slots, table);
  insert_all(context, step.fine, slots);
  clear<int32_t>(context, table);
  for_each(context, table.size(), step);
}

void parent_table(const Context& context, In parents, In offset_of, int64_t coarse_rows,
                  bool upwards, Out table) {
  const Parents rows(parents, offset_of, coarse_rows, table);
  if (upwards) return for_each(context, rows.fine_rows, ListParent{rows});
  clear<int32_t>(context, table);
  for_each(context, rows.fine_rows, ListChild{rows});
}

void invert_table(const Context& context, In table, In order, Out inverse) {
  const InvertColumn step(table, order, inverse);
  clear<int32_t>(context, inverse);
  for_each(context, step.map.columns, step);
}

void mark_present(const Context& context, In table, Out marks) {
  for_each(context, marks.size() / 2, MarkPresent(table, marks));
}

void pack_entries(const Context& context, In table, In marks, In ends, Out packed) {
  for_each(context, ends.size() + 1, PackEntries(table, marks, ends, packed));
}

}  // namespace gridkit
