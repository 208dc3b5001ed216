#include "common/device.h"
#include "grid/kernels.h"
#include "grid/nearest.h"

namespace gridkit {
namespace {

constexpr int kThreads = 128, kStaged = 512;

// A thread for each query. A block reads the other cloud through shared memory.
template <class A>
__global__ void nearest_kernel(NearestSearch<A> op) {
  A* staged = shared_memory<A>();
  const int64_t blocks = ceil_div(op.count, kThreads);
  for (int64_t block = blockIdx.x; block < op.batch * blocks; block += gridDim.x) {
    const int64_t item = block / blocks, query = (block - item * blocks) * kThreads + threadIdx.x;
    const A* own = op.queries + 3 * (item * op.count + smaller(query, op.count - 1));
    const A x = own[0], y = own[1], z = own[2];
    A least = A(INFINITY);
    int64_t nearest = 0;
    for (int64_t first = 0; first < op.candidates; first += kStaged) {
      const int size = int(smaller<int64_t>(kStaged, op.candidates - first));
      const A* points = op.points + 3 * (item * op.candidates + first);
      __syncthreads();
      for (int at = threadIdx.x; at < 3 * size; at += kThreads) staged[at] = points[at];
      __syncthreads();
      int found = -1;
      for (int point = 0; point < size; ++point) {
        const A distance = squared_distance(x, y, z, staged + 3 * point);
        if (distance < least) least = distance, found = point;
      }
      if (found >= 0) nearest = first + found;
    }
    if (query < op.count) op.nearest[item * op.count + query] = nearest;
  }
}

}  // namespace

void nearest_points(const Context& context, In queries, In points, Out nearest) {
  with_wide_type(queries, [&](auto zero) {
    using A = decltype(zero);
    const NearestSearch<A> op(queries, points, nearest);
    const unsigned blocks = resident_blocks(context, op.batch * ceil_div(op.count, kThreads));
    launch(context, nearest_kernel<A>, {blocks, kThreads, 3 * kStaged * sizeof(A)}, op);
  });
}

}  // namespace gridkit
