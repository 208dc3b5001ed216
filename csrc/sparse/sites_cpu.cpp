// Checking and making sites on the CPU. See "New sites" in docs/kernels.md.
#include <mutex>
#include <numeric>

#include "sparse/equal_rows_cpu.h"
#include "sparse/kernels.h"
#include "sparse/sites.h"

namespace gridkit {
namespace {

// The first row that is out of range, or -1. Nearly none is, so the loop over them has no branch,
// and may vectorise. If one is, a second loop finds it: a step writes the same each time.
template <class Step>
int64_t first_rejected(const Context& context, int64_t count, int64_t cost, const Step& step) {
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
  return int64_t(first);
}

template <class I>
int64_t first_outside(const Context& context, int64_t rows, const Inside<I> step) {
  if (step.width != 4) return first_rejected(context, rows, 4, step);
  if (step.copy == nullptr) {
    return first_rejected(context, rows, 1, [step](int64_t row) { return step(row, 4, false); });
  }
  return first_rejected(context, rows, 2, [step](int64_t row) { return step(row, 4, true); });
}

// A mark is for 32 rows at one offset: a bit for each whose site exists, and their number.
struct MarkReached {
  Reach reach;
  uint32_t* marks;
  int32_t* counts;

  GK_SHARED_FN void operator()(int64_t mark) const {
    const int64_t k = mark / reach.groups(), first = (mark - k * reach.groups()) * Reach::kGroup;
    const int count = int(smaller<int64_t>(Reach::kGroup, reach.from.rows - first));
    uint32_t present = 0;
    for (int r = 0; r < count; ++r) {
      bool exists = true;
      int64_t at;
      for (int axis = 0; axis < reach.window.axes; ++axis) {
        exists &= reach.along(axis, first + r, k, at);
      }
      present |= uint32_t(exists) << r;
    }
    marks[mark] = present, counts[mark] = count_bits(present);
  }
};

// Lists the sites that are reached, with repeats. Those of one offset come before those of the
// next.
struct ListReached {
  Reach reach;
  uint32_t* marks = nullptr;  // Without them, a site that does not exist is listed too.
  int32_t* ends = nullptr;    // The running sum of their counts.
  int32_t* sites = nullptr;
  int32_t* places = nullptr;  // For each row: where its site is listed, and its position in that.

  int64_t place(int64_t row, int64_t k) const {
    if (marks == nullptr) return k * reach.from.rows + row;
    const int64_t mark = k * reach.groups() + row / Reach::kGroup;
    const uint32_t from_here_on = marks[mark] >> row % Reach::kGroup;
    return from_here_on & 1 ? int64_t(ends[mark]) - count_bits(from_here_on) : -1;
  }

  bool operator()(int64_t row) const {
    const int width = reach.from.width;
    bool fine = true;
    if (places != nullptr) places[2 * row] = places[2 * row + 1] = -1;
    for (int64_t k = 0; k < reach.window.count; ++k) {
      const int64_t to = place(row, k);
      if (to < 0) continue;
      bool fits;
      const Cell site = reach.site(row, k, fits);
      fine &= fits;
      for (int axis = 0; axis < kMaxWidth; ++axis) {
        if (axis < width) sites[to * width + axis] = int32_t(site.at[axis]);
      }
      if (places == nullptr || site.at[0] < 0) continue;
      places[2 * row] = int32_t(to), places[2 * row + 1] = reach.position(row, k, site);
    }
    return fine;
  }
};

// The list. It also sets the verdict's first number, and fills the parents with places in it.
Coords list_reached(const Context& context, const Reach& reach, int64_t each,
                    const FoundSites& found) {
  ListReached list{reach};
  list.places = found.parents;
  Coords listed = reach.from;
  listed.rows *= reach.window.count;
  if (each < reach.window.count && listed.rows > 0) {
    const int64_t marks = reach.window.count * reach.groups();
    Workspace for_marks;
    for_marks.reserve(list.marks, marks);
    for_marks.reserve(list.ends, marks);
    for_marks.allocate(context);
    for_each(context, marks, 8 * Reach::kGroup, MarkReached{reach, list.marks, list.ends});
    listed.rows = *(std::partial_sum(list.ends, list.ends + marks, list.ends) - 1);
  }
  Workspace for_sites;
  for_sites.reserve(list.sites, listed.rows * listed.width);
  fresh<uint8_t>(for_sites.allocate(context));
  found.verdict[0] = first_rejected(context, reach.from.rows, 8 * reach.window.count, list);
  listed.values = list.sites;
  return listed;
}

bool leads_to_itself(const Reach& reach) {
  bool same = reach.window.count == 1 && reach.rule == Rule::floor && !reach.has_shape;
  for (int axis = 0; same && axis < reach.window.axes; ++axis) {
    same = reach.window.stride[axis] == 1 && reach.window.offsets[axis] == 0;
  }
  return same;
}

}  // namespace

void quantize(const Context& context, In points, Reals sizes, In batch, int last_item, int limit,
              Out coords, Out verdict) {
  int64_t* rejected = verdict.data<int64_t>();
  with_float_type(points, [&](auto zero) {
    const Quantize<decltype(zero)> step(points, sizes, batch, coords);
    const auto run = [&](const auto& each) {
      rejected[0] = first_rejected(context, points.shape[0], 8, each);
    };
    if constexpr (std::is_floating_point_v<decltype(zero)>) {
      if (step.axes == 3 && !batch.given())
        return run([step](int64_t row) { return step(row, 0, 3); });
      if (step.axes == 3) return run([step](int64_t row) { return step(row, step.batch[row], 3); });
    }
    run(step);
  });
  rejected[1] = first_outside(context, points.shape[0], near_the_origin(coords, last_item, limit));
}

void check_sites(const Context& context, In coords, Ints low, Ints high, bool distinct, Out copy,
                 Out verdict) {
  int64_t* rejected = verdict.data<int64_t>();
  with_integer_type(coords, [&](auto zero) {
    const Inside<decltype(zero)> step(coords, low, high, copy);
    rejected[0] = first_outside(context, coords.shape[0], step);
  });
  rejected[1] = -1;
  if (!distinct) return;
  const EqualRows equal(context, Coords(copy));
  rejected[1] = first_rejected(context, coords.shape[0], 1, [equal](int64_t row) {
    return bool(equal.is_first[row] | (equal.first[row] < 0));
  });
}

void find_sites(const Context& context, In coords, Ints offsets, Ints stride, Ints shape, int rule,
                int64_t each, bool clears, Out sites, Out parents, Out rows, Out firsts,
                Out verdict) {
  const Reach reach(coords, offsets, stride, shape, rule);
  const FoundSites found(reach, each, sites, parents, rows, firsts, verdict);
  found.verdict[0] = -1;
  const bool needs_no_list = leads_to_itself(reach) && !parents.given();
  const Coords listed = needs_no_list ? reach.from : list_reached(context, reach, each, found);
  const EqualRows equal(context, listed);
  int32_t *first = equal.first, *ends = equal.is_first;
  std::partial_sum(ends, ends + listed.rows, ends);
  const int64_t count = found.verdict[1] = listed.rows > 0 ? ends[listed.rows - 1] : 0;

  const auto site_of = [=](int64_t at) {
    return at < 0 || first[at] < 0 ? -1 : ends[first[at]] - 1;
  };
  for_each(context, listed.rows, 2, [=](int64_t at) {
    if (found.rows != nullptr) found.rows[at] = site_of(at);
    if (first[at] == at) found.add(ends[at] - 1, listed.cell(at), at);
  });
  for_each(context, parents.size() / 2, 1,
           [=](int64_t row) { found.parents[2 * row] = site_of(found.parents[2 * row]); });
  if (!clears || count >= found.room) return;
  fill_long(found.sites + count * found.width, (found.room - count) * found.width, -1);
  if (firsts.given()) fill_long<int64_t>(found.firsts + count, found.room - count, -1);
}

}  // namespace gridkit
