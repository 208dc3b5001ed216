// Checking and making sites on a GPU. See "New sites" in docs/kernels.md.
#include "common/marks.h"
#include "common/preparation.h"
#include "sparse/hash_cuda.h"
#include "sparse/kernels.h"
#include "sparse/sites.h"

namespace gridkit {
namespace {

// Notes the first row for which a step returns false. `rejected` has been set to -1.
template <class Step>
struct Checked {
  Step step;
  int64_t* rejected;

  __device__ void operator()(int64_t row) const {
    if (!step(row)) atomic_min_index(rejected, row);
  }
};

template <class Step>
void for_each_checked(const Context& context, int64_t count, const Step& step, int64_t* rejected) {
  for_each(context, count, Checked<Step>{step, rejected});
}

template <class First, class Second>
struct Both {
  First first;
  Second second;

  __device__ void operator()(int64_t row) const { first(row), second(row); }
};

struct IsFirst {
  SiteTable table;

  __device__ bool operator()(int64_t row) const {
    return !table.sites.is_site(row) || table.find(table.sites.cell(row)) == row;
  }
};

// The steps of find_sites. An item is a row at an offset, and 32 items make one word of marks.
struct Finding {
  HashTable<Reach> table;
  FoundSites found;
  Marks firsts;  // The items that are the first to reach their sites.

  // As the hash table names the item's site, or -1 beyond the last row.
  __device__ int64_t name(int64_t item) const {
    const unsigned mark = unsigned(item / kWarpSize), groups = unsigned(table.sites.groups());
    const int64_t row = int64_t(mark % groups) * kWarpSize + item % kWarpSize;
    return row < table.sites.from.rows ? int64_t(mark / groups) << 32 | row : -1;
  }

  // The number of the site that has this first name, or -1 if it is not a first one.
  __device__ int32_t number(int64_t name) const {
    const uint32_t row = uint32_t(name);
    const int64_t mark = (name >> 32) * table.sites.groups() + row / kWarpSize;
    const Marks::Place place = firsts.place(mark, row % kWarpSize);
    return place.is_marked ? int32_t(place.before) : -1;
  }
};

struct InsertReached : Finding {
  __device__ void operator()(int64_t item) const {
    const int64_t own = name(item);
    if (own < 0) return;
    bool fits;
    if (table.sites.site(uint32_t(own), own >> 32, fits).at[0] < 0) return;
    if (!fits) atomic_min_index(found.verdict, uint32_t(own));
    insert_atomically(table, own);
  }
};

struct ReachesFirst : Finding {
  __device__ bool operator()(int64_t item) const {
    const int64_t own = name(item);
    const Cell site = own < 0 ? Cell{{-1}} : table.sites.cell(own);
    return site.at[0] >= 0 && table.find(site) == own;
  }
};

// The parents and the rows have been set to -1.
struct NumberSites : Finding {
  __device__ void operator()(int64_t item) const {
    if (item == 0) found.verdict[1] = firsts.total();
    const int64_t own = firsts.words > 0 ? name(item) : -1;
    if (own < 0) return;
    const int64_t row = uint32_t(own);
    int32_t site_number = number(own);
    if (site_number < 0 && found.parents == nullptr && found.rows == nullptr) return;
    const Cell site = table.sites.cell(own);
    if (site.at[0] < 0) return;
    if (site_number >= 0) {
      found.add(site_number, site, row);
    } else {
      site_number = number(table.find(site));
    }
    if (found.rows != nullptr) found.rows[row] = site_number;
    if (found.parents == nullptr) return;
    found.parents[2 * row] = site_number;
    found.parents[2 * row + 1] = table.sites.position(row, own >> 32, site);
  }
};

}  // namespace

void quantize(const Context& context, In points, Reals sizes, In batch, int last_item, int limit,
              Out coords, Out verdict) {
  int64_t* rejected = verdict.data<int64_t>();
  fill_bytes(context, rejected, 0xff, 2 * sizeof *rejected);
  with_float_type(points, [&](auto zero) {
    using Step = Quantize<decltype(zero)>;
    const Checked<Step> place{{points, sizes, batch, coords}, rejected};
    const Checked<Inside<int32_t>> check{near_the_origin(coords, last_item, limit), rejected + 1};
    for_each(context, points.shape[0], Both<Checked<Step>, Checked<Inside<int32_t>>>{place, check});
  });
}

void check_sites(const Context& context, In coords, Ints low, Ints high, bool distinct, Out copy,
                 Out verdict) {
  int64_t *rejected = verdict.data<int64_t>(), *slots;
  const int64_t rows = coords.shape[0], slot_count = distinct ? slots_for(Coords(copy).rows, 2) : 0;
  Workspace workspace;
  workspace.reserve(slots, slot_count);
  workspace.allocate(context);
  Preparation preparation;
  preparation.clear(rejected, 2);
  preparation.clear(slots, slot_count);
  preparation.run(context);
  with_integer_type(coords, [&](auto zero) {
    for_each_checked(context, rows, Inside<decltype(zero)>(coords, low, high, copy), rejected);
  });
  if (!distinct) return;
  const SiteTable table(Coords(copy), slots, slot_count);
  for_each(context, rows, InsertRow{table});
  for_each_checked(context, rows, IsFirst{table}, rejected + 1);
}

void find_sites(const Context& context, In coords, Ints offsets, Ints stride, Ints shape, int rule,
                int64_t each, bool clears, Out sites, Out parents, Out rows, Out firsts,
                Out verdict) {
  static_assert(Reach::kGroup == kWarpSize);
  const Reach reach(coords, offsets, stride, shape, rule);
  const FoundSites found(reach, each, sites, parents, rows, firsts, verdict);
  // Most of the sites that are reached are repeats, so the table is seldom this full.
  const int64_t slot_count = slots_for(each * reach.from.rows, 1.5);
  Finding job{{reach, nullptr, slot_count}, found, Marks(reach.window.count * reach.groups())};
  int32_t* list;
  Workspace workspace;
  workspace.reserve(job.table.slots, slot_count);
  workspace.reserve(list, offsets.size());
  job.firsts.reserve(workspace);
  workspace.allocate(context);
  job.table.sites.window.offsets = list;

  Preparation preparation;
  preparation.clear(job.table.slots, slot_count);
  preparation.clear(found.verdict, 1);
  preparation.clear(job.firsts.arrivals, 1);
  preparation.clear(found.parents, parents.size());
  preparation.clear(found.rows, rows.size());
  if (clears) preparation.clear(found.sites, sites.size());
  if (clears) preparation.clear(found.firsts, firsts.size());
  preparation.run(context, list, offsets);
  const int64_t items = job.firsts.words * kWarpSize;
  for_each(context, items, InsertReached{job});
  mark(context, job.firsts, ReachesFirst{job});
  for_each(context, larger<int64_t>(items, 1), NumberSites{job});
}

}  // namespace gridkit
