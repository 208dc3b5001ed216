#include "common/device.h"
#include "grid/kernels.h"
#include "grid/nearest.h"
// After device.h, which defines for_each.
#include "grid/curve_kernels.h"

namespace gridkit {
namespace {

constexpr int kThreads = 128, kStaged = 512;

// A thread for each query. A block reads the other cloud through shared memory.
template <class A>
__global__ void all_pairs_kernel(NearestSearch<A> op) {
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

// A complete binary tree of boxes over each cloud's points, in the order of the curve. Node 1 is
// the root, the children of node n are 2n and 2n + 1, and the leaves share the points evenly.
template <class A>
struct BoxTree {
  using Best = Match<A, int64_t>;

  NearestSearch<A> op;
  int64_t leaves;
  const int64_t *query_order, *point_order;
  Box<A>* boxes;
  int64_t* least_indices;

  GK_SHARED_FN int64_t slot(int64_t item, int64_t node) const { return item * 2 * leaves + node; }

  // Calls visit(index, point) for each point of a leaf.
  template <class Visit>
  GK_SHARED_FN void for_each_point(int64_t item, int64_t node, const Visit& visit) const {
    const int64_t size = ceil_div(op.candidates, leaves), begin = (node - leaves) * size;
    for (int64_t at = begin; at < smaller(op.candidates, begin + size); ++at) {
      const int64_t index = point_order[item * op.candidates + at];
      visit(index, op.points + 3 * (item * op.candidates + index));
    }
  }

  GK_SHARED_FN void build(int64_t item, int64_t node) const {
    Box<A> box;
    int64_t least = op.candidates;
    if (node >= leaves) {
      for_each_point(item, node, [&](int64_t index, const A* point) {
        if (!is_finite(point)) return;
        box.include(point, point);
        least = smaller(least, index);
      });
    } else {
      for (int64_t child = slot(item, 2 * node); child <= slot(item, 2 * node + 1); ++child) {
        box.include(boxes[child].low, boxes[child].high);
        least = smaller(least, least_indices[child]);
      }
    }
    boxes[slot(item, node)] = box;
    least_indices[slot(item, node)] = least;
  }

  GK_SHARED_FN int64_t search(int64_t item, A x, A y, A z) const {
    const auto bound = [&](int64_t node) -> Best {
      return {boxes[slot(item, node)].least_distance(x, y, z), least_indices[slot(item, node)]};
    };
    Best best{A(INFINITY), 0};
    // In place of a stack: bit b says that the ancestor b levels up has a sibling still to visit.
    uint64_t waiting = 0;
    for (int64_t node = 1;;) {
      if (bound(node).beats(best)) {
        if (node < leaves) {
          node = 2 * node + bound(2 * node + 1).beats(bound(2 * node));
          waiting = waiting << 1 | 1;
          continue;
        }
        for_each_point(item, node, [&](int64_t index, const A* point) {
          const Best found{squared_distance(x, y, z, point), index};
          if (found.beats(best)) best = found;
        });
      }
      if (waiting == 0) return best.index;
      while (waiting % 2 == 0) waiting >>= 1, node >>= 1;
      waiting ^= 1, node ^= 1;
    }
  }
};

// A thread for each of the `width` nodes of one level.
template <class A>
__global__ void build_level_kernel(BoxTree<A> tree, int64_t width) {
  for (int64_t at = first_item(); at < tree.op.batch * width; at += item_step()) {
    tree.build(at / width, width + at % width);
  }
}

// A thread for each query. In the order of the curve, those of a warp take nearly the same path.
template <class A>
__global__ void tree_search_kernel(BoxTree<A> tree) {
  const NearestSearch<A>& op = tree.op;
  for (int64_t at = first_item(); at < op.batch * op.count; at += item_step()) {
    const int64_t item = at / op.count, query = item * op.count + tree.query_order[at];
    const A* own = op.queries + 3 * query;
    op.nearest[query] = is_finite(own) ? tree.search(item, own[0], own[1], own[2]) : 0;
  }
}

}  // namespace

void nearest_points(const Context& context, In queries, In points, In query_order, In point_order,
                    Out boxes, Out least_indices, Out nearest) {
  with_wide_type(queries, [&](auto zero) {
    using A = decltype(zero);
    const NearestSearch<A> op(queries, points, nearest);
    if (!boxes.given()) {
      const unsigned blocks = resident_blocks(context, op.batch * ceil_div(op.count, kThreads));
      return launch(context, all_pairs_kernel<A>, {blocks, kThreads, 3 * kStaged * sizeof(A)}, op);
    }
    const BoxTree<A> tree{op,
                          boxes.shape[1] / 2,
                          query_order.data<int64_t>(),
                          point_order.data<int64_t>(),
                          reinterpret_cast<Box<A>*>(boxes.data<A>()),
                          least_indices.data<int64_t>()};
    for (int64_t width = tree.leaves; width >= 1; width /= 2) {
      launch_over(context, op.batch * width, build_level_kernel<A>, tree, width);
    }
    launch_over(context, op.batch * op.count, tree_search_kernel<A>, tree);
  });
}

}  // namespace gridkit
