#include "common/preparation.h"
#include "sparse/hash_cuda.h"
#include "sparse/kernels.h"
#include "sparse/maps.h"
#include "sparse/schedule.h"

namespace gridkit {
namespace {

// Sets a map's entries to -1, and fills in an order that is not left to the sort.
Preparation blank(const NewMap& map) {
  Preparation preparation;
  preparation.clear(map.entries(), map.table().size());
  preparation.count_up(map.plain_order(), map.table().shape[1]);
  return preparation;
}

}  // namespace

bool reads_packed_maps() { return false; }

void neighbor_map(const Context& context, In fine, In coarse, Ints offsets, Ints stride,
                  Ints mirror, bool sorts, Out table, Out order) {
  Neighbors step(fine, coarse, offsets, stride, mirror);
  int32_t* lists;
  Workspace workspace;
  workspace.reserve(step.fine.slots, step.fine.mask + 1);
  workspace.reserve(lists, offsets.size() + mirror.size());
  NewMap map(context, workspace, sorts, table, order);
  workspace.allocate(context);
  step.table = map.entries(), step.window.offsets = lists;
  if (step.mirror != nullptr) step.mirror = lists + offsets.size();

  Preparation preparation = blank(map);
  preparation.clear(step.fine.slots, step.fine.mask + 1);
  preparation.run(context, lists, offsets, mirror);
  for_each(context, step.fine.sites.rows, InsertRow{step.fine});
  for_each(context, table.size(), step);
  map.finish(context);
}

void parent_map(const Context& context, In parents, Ints offset_of, int64_t coarse_rows,
                bool upwards, bool sorts, Out table, Out order) {
  Parents rows(parents, offset_of, coarse_rows);
  int32_t* list;
  Workspace workspace;
  workspace.reserve(list, offset_of.size());
  NewMap map(context, workspace, sorts, table, order);
  workspace.allocate(context);
  rows.table = map.entries(), rows.offset_of = list;

  blank(map).run(context, list, offset_of);
  if (upwards) {
    for_each(context, rows.fine_rows, ListParent{rows});
  } else {
    for_each(context, rows.fine_rows, ListChild{rows});
  }
  map.finish(context);
}

void inverse_map(const Context& context, In given_table, In given_order, bool sorts, Out table,
                 Out order) {
  InvertColumn step(given_table, given_order, table);
  Workspace workspace;
  NewMap map(context, workspace, sorts, table, order);
  workspace.allocate(context);
  step.inverse = map.entries();

  blank(map).run(context);
  for_each(context, step.map.columns, step);
  map.finish(context);
}

void mark_present(const Context& context, In table, Out marks) {
  for_each(context, marks.size() / 2, MarkPresent(table, marks));
}

void pack_entries(const Context& context, In table, In marks, In ends, Out packed) {
  for_each(context, ends.size() + 1, PackEntries(table, marks, ends, packed));
}

}  // namespace gridkit

#include "sparse/corner_kernels.h"
