#pragma once

#include <vector>

#include "common/pages.h"
#include "common/parallel.h"
#include "grid/bricks.h"

namespace gridkit {

template <class Op>
void write_keys(const Context& context, const Op& op, Out keys) {
  int64_t* out = keys.data<int64_t>();
  parallel_ranges(context, op.total(), 4, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) out[point] = point_key(op, point);
  });
}

// The part of one cloud's grid that a task sums into: a few channels of the vertices from `low` to
// below `high` on axis 0.
template <class A>
struct Slab {
  A* sums;  // Of the volume's first vertex.
  int channels;
  int64_t vertex_stride, channel_stride;
  int low, high;
};

// Whenever a brick has got another crowd of points, moves the sums of its patch to float64. That
// depends only on the order of the points, and not on how the grid is cut into slabs.
template <class A>
class Spills {
 public:
  template <class Op>
  Spills(const Op& op, Slab<A> slab) : bricks_(op), slab_(slab) {
    const Volume all = bricks_.all();
    first_ = all.index(bricks_.along_axis(slab.low - bricks_.width + 1), 0, 0);
    const int64_t end = all.index(bricks_.along_axis(slab.high - 1) + 1, 0, 0);
    if (may_sum_long(op)) tallies_.resize(end - first_);
  }

  // Counts points that have been added, given their bricks, or -1 for those that add nothing.
  // Inlined, its few values would not get registers.
  __attribute__((noinline)) void count(const int64_t* bricks, int points) {
    uint8_t* const tallies = tallies_.data();
    const int64_t first = first_, size = tallies_.size();
#pragma GCC unroll 4
    for (int p = 0; p < points; ++p) {
      const int64_t at = bricks[p] - first;
      if (!is_index(at, size)) continue;
      if (__builtin_expect((tallies[at] += kStep) == 0, false)) spill(bricks[p]);
    }
  }

  void put_back() {
    for (const int64_t brick : spilled_)
      visit(brick, [](A& sum, double kept) { sum = A(sum + kept); });
  }

 private:
  // A tally wraps around to 0 after each crowd.
  static constexpr uint8_t kStep = 256 / kCrowd;
  static_assert(kStep * kCrowd == 256);

  int64_t patch_size() const { return bricks_.patch().size() * slab_.channels; }

  __attribute__((noinline)) void spill(int64_t brick) {
    patch_of_.resize(tallies_.size(), -1);
    if (patch_of_[brick - first_] < 0) {
      patch_of_[brick - first_] = int32_t(spilled_.size());
      spilled_.push_back(brick);
      patches_.resize(patches_.size() + patch_size());
    }
    visit(brick, [](A& sum, double& kept) { kept += sum, sum = 0; });
  }

  // Calls body(sum, kept) for each element of a spilled brick's patch that lies in the slab.
  template <class Body>
  void visit(int64_t brick, const Body& body) {
    const Volume volume = bricks_.volume, patch = bricks_.patch();
    const auto [o0, o1, o2] = bricks_.origin(brick);
    const int first = larger(o2, 0), length = smaller(o2 + patch.n2, volume.n2) - first;
    double* kept = &patches_[patch_of_[brick - first_] * patch_size()];
    for (int c = 0; c < slab_.channels; ++c) {
      for (int v0 = larger(o0, slab_.low); v0 < smaller(o0 + patch.n0, slab_.high); ++v0) {
        for (int v1 = larger(o1, 0); v1 < smaller(o1 + patch.n1, volume.n1); ++v1) {
          A* row = slab_.sums + c * slab_.channel_stride +
                   volume.index(v0, v1, first) * slab_.vertex_stride;
          for (int at = 0; at < length; ++at) body(row[at * slab_.vertex_stride], *kept++);
        }
      }
    }
  }

  Bricks bricks_;
  Slab<A> slab_;
  int64_t first_;                  // The first brick that reaches the slab.
  std::vector<uint8_t> tallies_;   // Of the bricks that do.
  std::vector<int32_t> patch_of_;  // For each of those, its place in spilled_, or -1.
  std::vector<int64_t> spilled_;   // Bricks, in the order of their first spills.
  std::vector<double> patches_;    // Their sums.
};

}  // namespace gridkit
