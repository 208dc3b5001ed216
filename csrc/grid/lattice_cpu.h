#pragma once

#include <vector>

#include "common/pages.h"
#include "common/parallel.h"
#include "grid/lattice.h"
#include "grid/spills.h"

namespace gridkit {

template <class Op>
void write_keys(const Context& context, const Op& op, Out keys) {
  int64_t* out = keys.data<int64_t>();
  parallel_ranges(context, op.total(), 4, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) out[point] = point_key(op, point);
  });
}

// What one task has spilled. A vertex is the address of its first channel, and the task's other
// channels follow `stride` apart.
template <class A>
class Spills {
 public:
  // At most `vertices` different ones are taken.
  Spills(int64_t vertices, int channels, int64_t stride)
      : channels_(channels), stride_(stride), slots_(kNeeded ? 2 * vertices : 0, -1) {
    vertices_.reserve(slots_.size() / 2);
    sums_.reserve(slots_.size() / 2 * channels);
  }

  // Moves a vertex's sums so far out of the grid.
  void take(A* vertex) {
    if (!kNeeded) return;
    double* sums = sums_of(vertex);
    for (int c = 0; c < channels_; ++c) {
      sums[c] += vertex[c * stride_];
      vertex[c * stride_] = 0;
    }
  }

  void put_back() const {
    const double* sums = sums_.data();
    for (A* vertex : vertices_) {
      for (int c = 0; c < channels_; ++c) vertex[c * stride_] = A(*sums++ + vertex[c * stride_]);
    }
  }

 private:
  static constexpr bool kNeeded = std::is_same_v<A, float>;

  // Not std::unordered_map, which would allocate for every vertex.
  double* sums_of(A* vertex) {
    size_t at = scramble(reinterpret_cast<uintptr_t>(vertex)) % slots_.size();
    while (slots_[at] >= 0 && vertices_[slots_[at]] != vertex) at = (at + 1) % slots_.size();
    if (slots_[at] < 0) {
      slots_[at] = int64_t(vertices_.size());
      vertices_.push_back(vertex);
      sums_.resize(sums_.size() + channels_);
    }
    return &sums_[slots_[at] * channels_];
  }

  int channels_;
  int64_t stride_;
  std::vector<int64_t> slots_;  // A hash table of positions in vertices_, or -1.
  std::vector<A*> vertices_;
  std::vector<double> sums_;
};

}  // namespace gridkit
