#include "grid/kernels.h"
#include "grid/tree_cuda.h"

namespace gridkit {
namespace {

constexpr int kThreads = 128, kStaged = 512;

// A thread for each query, and a block for some of one cloud.
struct Queries {
  int64_t cloud, first, count;

  template <class A>
  static unsigned blocks(const CloudPairs<A>& clouds) {
    const int64_t each = ceil_div(clouds.count(0), kThreads) + ceil_div(clouds.count(1), kThreads);
    require(clouds.batch * each <= INT32_MAX, "fewer than 2^30 clouds");
    return unsigned(clouds.batch * each);
  }

  template <class A>
  __device__ explicit Queries(const CloudPairs<A>& clouds) {
    const unsigned of_first = unsigned(ceil_div(clouds.count(0), kThreads));
    const unsigned each = of_first + unsigned(ceil_div(clouds.count(1), kThreads));
    const unsigned block = blockIdx.x % each, is_second = block >= of_first;
    cloud = int64_t(blockIdx.x / each) * 2 + is_second;
    first = int64_t(block - is_second * of_first) * kThreads, count = clouds.count(cloud);
  }

  // A spare thread repeats the last query, and writes nothing.
  __device__ int64_t own() const { return smaller(first + threadIdx.x, count - 1); }
  __device__ bool is_spare() const { return first + threadIdx.x >= count; }
};

// A block reads the other cloud through shared memory.
template <class A>
__global__ void all_pairs_kernel(const CloudPairs<A> clouds) {
  A* staged = shared_memory<A>();
  const Queries queries(clouds);
  const int64_t other = queries.cloud ^ 1, candidates = clouds.count(other);
  const A* own = clouds.point(queries.cloud, queries.own());
  const A x = own[0], y = own[1], z = own[2];
  A least = A(INFINITY);
  int64_t nearest = 0;
  for (int64_t first = 0; first < candidates; first += kStaged) {
    const int size = int(smaller<int64_t>(kStaged, candidates - first));
    const A* points = clouds.point(other, first);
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
  if (!queries.is_spare()) clouds.answer(queries.cloud, queries.own(), nearest);
}

// A warp's queries are neighbours on the curve, and descend together into whatever any of them
// needs. So no branch divides the warp, and one read serves all its lanes.
template <class A>
__device__ __forceinline__ int32_t search(const typename Forest<A>::Tree tree,
                                          const A (&query)[3]) {
  using Best = Match<A, int32_t>;
  const A x = query[0], y = query[1], z = query[2];
  const bool searches = is_finite(query);
  Best best{A(INFINITY), 0};
  const auto bound = [&](int node) -> Best {
    const auto found = tree.nodes[node];
    return {found.box.least_distance(x, y, z), found.least_index};
  };
  const auto lanes_that_need = [&](Best box) { return ballot(searches && box.beats(best)); };
  // In place of a stack: bit b says that the ancestor b levels up has a sibling still to visit.
  uint32_t waiting = 0;
  for (int node = 1;;) {
    if (node < tree.leaves) {
      const Best left = bound(2 * node), right = bound(2 * node + 1);
      const uint32_t for_left = lanes_that_need(left), for_right = lanes_that_need(right);
      if (const uint32_t voters = for_left | for_right) {
        // A lane's nearer box is one that it needs, so the majority's is too.
        node = 2 * node + (2 * count_bits(voters & ballot(right.beats(left))) > count_bits(voters));
        waiting = waiting << 1 | (for_left != 0 && for_right != 0);
        continue;
      }
    } else {
#pragma unroll 4
      for (int at = tree.begin(node), end = tree.begin(node + 1); at < end; ++at) {
        const auto point = tree.points[at];
        const Best found{squared_distance(x, y, z, point.at), point.index};
        if (found.beats(best)) best = found;
      }
    }
    do {
      if (waiting == 0) return best.index;
      const int up = trailing_zeros(waiting);
      waiting = waiting >> up ^ 1, node = node >> up ^ 1;
    } while (lanes_that_need(bound(node)) == 0);
  }
}

template <class A>
__global__ void tree_search_kernel(const Forest<A> forest) {
  const Queries queries(forest.clouds);
  const auto own = forest.tree(queries.cloud).points[queries.own()];
  const int32_t nearest = search<A>(forest.tree(queries.cloud ^ 1), own.at);
  if (!queries.is_spare()) forest.clouds.answer(queries.cloud, own.index, nearest);
}

}  // namespace

void nearest_points(const Context& context, In a, In b, bool by_trees, Out nearest, Out there,
                    Out back) {
  with_wide_type(a, [&](auto zero) {
    using A = decltype(zero);
    const CloudPairs<A> clouds(a, b, nearest, there, back);
    const unsigned blocks = Queries::blocks(clouds);
    if (by_trees && blocks > 0) {
      return launch(context, tree_search_kernel<A>, {blocks, kThreads},
                    grow_forest(context, clouds));
    }
    launch(context, all_pairs_kernel<A>, {blocks, kThreads, 3 * kStaged * sizeof(A)}, clouds);
  });
}

}  // namespace gridkit
