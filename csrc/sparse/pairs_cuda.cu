#include "common/marks.h"
#include "sparse/kernels.h"
#include "sparse/pairs.h"

namespace gridkit {
namespace {

// An item is a row at an offset.
struct Listing {
  PairsByRow by_row;
  PairLists lists;
  Marks present;

  __device__ unsigned words_each() const { return unsigned(lists.capacity / kWarpSize); }
  __device__ int offset(int64_t item) const { return unsigned(item / kWarpSize) / words_each(); }
  __device__ int64_t row(int64_t item) const { return item - offset(item) * lists.capacity; }
  __device__ int64_t before(int offset) const {
    return present.place(int64_t(offset) * words_each(), 0).before;
  }
};

struct NoteColumn : Listing {
  __device__ void operator()(int64_t column) const {
    if (column == 0) *present.arrivals = -1;
    by_row.note(column);
  }
};

struct HasPair : Listing {
  __device__ bool operator()(int64_t item) const {
    return by_row(offset(item), row(item)).source >= 0;
  }
};

// The items without a pair fill the rest of the list.
struct WritePair : Listing {
  __device__ void operator()(int64_t item) const {
    const int k = offset(item);
    const int64_t first = before(k), end = before(k + 1), own = row(item);
    if (own == 0) lists.set_head(k, first, end, present.total());
    const Marks::Place place = present.place(item / kWarpSize, item % kWarpSize);
    const int64_t at = place.is_marked ? place.before - first : end - place.before + own;
    lists.of(k)[at] = place.is_marked ? by_row(k, own) : Pair{-1, -1};
  }
};

}  // namespace

void list_pairs(const Context& context, In table, In order, Out pairs) {
  const Map map(table, order, INT32_MAX);
  const PairLists lists(pairs, map);
  if (map.columns == 0) return fill_bytes(context, lists.all, 0, pairs.size() * sizeof(int32_t));
  const int64_t items = map.offsets * lists.capacity;
  Listing job{{map, nullptr}, lists, Marks(items / kWarpSize)};
  Workspace workspace;
  workspace.reserve(job.by_row.columns, map.columns);
  job.present.reserve(workspace);
  workspace.allocate(context);
  for_each(context, map.columns, NoteColumn{job});
  mark<4>(context, job.present, HasPair{job});
  for_each(context, items, WritePair{job});
}

}  // namespace gridkit
