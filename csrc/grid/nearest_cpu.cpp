#include "common/parallel.h"
#include "common/simd.h"
#include "grid/kernels.h"
#include "grid/nearest.h"

namespace gridkit {
namespace {

constexpr int kVectors = kVectorRegisters / 8;
// Only the least distance is kept within a run of points, and the best run is searched again.
constexpr int kRun = 32;

// Each lane holds a query.
template <class A>
void search_block(const NearestSearch<A>& op, int64_t item, int64_t first) {
  using Vector = typename Simd<A>::Vector;
  using Indices = decltype(Vector{} < Vector{});
  constexpr int kLanes = Simd<A>::kLanes;
  const A* queries = op.queries + 3 * (item * op.count + first);
  const A* points = op.points + 3 * item * op.candidates;
  const int size = int(smaller<int64_t>(kVectors * kLanes, op.count - first));

  A axes[3][kVectors * kLanes] = {};
  for (int q = 0; q < size; ++q) {
    for (int axis = 0; axis < 3; ++axis) axes[axis][q] = queries[3 * q + axis];
  }
  Vector x[kVectors], y[kVectors], z[kVectors], least[kVectors], before[kVectors];
  Indices best_run[kVectors] = {};
  for (int v = 0; v < kVectors; ++v) {
    x[v] = Simd<A>::load(axes[0] + v * kLanes), y[v] = Simd<A>::load(axes[1] + v * kLanes);
    z[v] = Simd<A>::load(axes[2] + v * kLanes);
    least[v] = before[v] = Vector{} + A(INFINITY);
  }
  for (int run = 0; int64_t(run) * kRun < op.candidates; ++run) {
    const int64_t end = smaller<int64_t>(op.candidates, (run + int64_t(1)) * kRun);
    for (int64_t point = int64_t(run) * kRun; point < end; ++point) {
      GK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vector distance = squared_distance(x[v], y[v], z[v], points + 3 * point);
        least[v] = distance < least[v] ? distance : least[v];
      }
    }
    GK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      best_run[v] = least[v] < before[v] ? Indices{} + run : best_run[v];
      before[v] = least[v];
    }
  }
  for (int q = 0; q < size; ++q) {
    const A wanted = before[q / kLanes][q % kLanes];
    int64_t point = int64_t(best_run[q / kLanes][q % kLanes]) * kRun;
    while (wanted < A(INFINITY) &&
           squared_distance(axes[0][q], axes[1][q], axes[2][q], points + 3 * point) != wanted) {
      ++point;
    }
    op.nearest[item * op.count + first + q] = point;
  }
}

}  // namespace

void nearest_points(const Context& context, In queries, In points, Out nearest) {
  with_wide_type(queries, [&](auto zero) {
    const NearestSearch<decltype(zero)> op(queries, points, nearest);
    constexpr int kBlock = kVectors * Simd<decltype(zero)>::kLanes;
    const int64_t blocks = ceil_div(op.count, kBlock);
    parallel_ranges(context, op.batch * blocks, op.candidates, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) search_block(op, at / blocks, at % blocks * kBlock);
    });
  });
}

}  // namespace gridkit
