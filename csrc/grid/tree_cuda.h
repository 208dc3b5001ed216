// A GPU's trees for the nearest-point search: a complete binary tree of boxes over each cloud's
// points, in the order of the Morton curve. Node 1 is the root, the children of node n are 2n and
// 2n + 1, and the leaves share the points evenly.
#pragma once

#include "common/device.h"
#include "common/sorting.h"
#include "grid/nearest.h"

namespace gridkit {

template <class A>
struct Forest {
  static constexpr int kLeaf = 16;

  struct alignas(16) Point {
    A at[3];
    int32_t index;  // In its cloud.
  };

  struct alignas(16) Node {
    Box<A> box;
    int32_t least_index;
  };

  struct Tree {
    Point* points;
    Node* nodes;
    int count, leaves, each;

    __device__ int begin(int leaf) const {
      return int(smaller<int64_t>(count, int64_t(leaf - leaves) * each));
    }
  };

  CloudPairs<A> clouds;
  int leaves_of_first, leaves_of_second;
  Point* points = nullptr;  // [B, N + M]
  Node* nodes = nullptr;

  explicit Forest(const CloudPairs<A>& clouds)
      : clouds(clouds),
        leaves_of_first(leaves_for(clouds.count(0))),
        leaves_of_second(leaves_for(clouds.count(1))) {}

  GK_SHARED_FN int64_t nodes_of_an_item() const {
    return 2 * (int64_t(leaves_of_first) + leaves_of_second);
  }

  __device__ Tree tree(int64_t cloud) const {
    const int count = int(clouds.count(cloud)),
              leaves = cloud % 2 ? leaves_of_second : leaves_of_first;
    Node* root = nodes + cloud / 2 * nodes_of_an_item() + cloud % 2 * 2 * leaves_of_first;
    return {points + clouds.first(cloud), root, count, leaves, (count - 1) / leaves + 1};
  }

 private:
  static int leaves_for(int64_t count) {
    return count <= kLeaf ? 1 : 2 * leaves_for(ceil_div(count, 2));
  }
};

// The box around a sample of a cloud's finite points, for all threads of the block. The curve
// decides only how fast the search is, so it need not hold every point.
template <class A>
__device__ __forceinline__ Box<A> sampled_box(const A* points, int64_t count) {
  const A* own = points + 3 * (scramble(threadIdx.x + 1) % count);
  Box<A> box;
  if (is_finite(own)) box.include(own, own);
  for (int step = 1; step < kWarpSize; step *= 2) {
    Box<A> other;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      other.low[axis] = shuffle_xor(box.low[axis], step);
      other.high[axis] = shuffle_xor(box.high[axis], step);
    }
    box.include(other.low, other.high);
  }
  Box<A>* of_warps = shared_memory<Box<A>>();
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = box;
  __syncthreads();
  for (int warp = 0; warp < kBlockSize / kWarpSize; ++warp)
    box.include(of_warps[warp].low, of_warps[warp].high);
  return box;
}

// A key is the cloud, counted down as the sort descends, and then the interleaved bits of the
// point's cell. The cells fill a cube that is `reach` times as wide as the sample.
struct Curve {
  static constexpr int kOfABlock = 4 * kBlockSize;

  int bits, reach;
  unsigned blocks_each;
  uint64_t* keys;
  int32_t* indices;
};

template <class A>
__global__ void curve_kernel(const CloudPairs<A> clouds, const Curve curve) {
  const int64_t cloud = blockIdx.x / curve.blocks_each, first = clouds.first(cloud);
  const int64_t begin = int64_t(blockIdx.x % curve.blocks_each) * Curve::kOfABlock;
  const int64_t end = smaller(clouds.count(cloud), begin + Curve::kOfABlock);
  if (begin >= end) return;
  const A* points = clouds.point(cloud, 0);
  const Box<A> box = sampled_box(points, clouds.count(cloud));
  A side = 0;
  for (int axis = 0; axis < 3; ++axis) side = larger(side, box.high[axis] - box.low[axis]);
  for (int64_t index = begin + threadIdx.x; index < end; index += kBlockSize) {
    uint64_t key = uint64_t(2 * clouds.batch - 1 - cloud) << 3 * curve.bits;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const A from_low = (points[3 * index + axis] - box.low[axis]) / side;
      const A fraction = (from_low + A(curve.reach / 2)) / A(curve.reach);
      const int cell = fraction > 0 ? int(smaller<A>(fraction, 1) * A((1 << curve.bits) - 1)) : 0;
      for (int bit = 0; bit < curve.bits; ++bit)
        key |= uint64_t(cell >> bit & 1) << (3 * bit + axis);
    }
    curve.keys[first + index] = key, curve.indices[first + index] = int32_t(index);
  }
}

constexpr int kLevelsOfABlock = 9;  // From a node for each thread up to one.

// A block builds a subtree, whose lowest level is `above` the leaves. A leaf also gathers its
// points.
template <class A>
__global__ void subtrees_kernel(const Forest<A> forest, const int32_t* order, int above,
                                unsigned blocks_each) {
  const int64_t cloud = blockIdx.x / blocks_each, first = forest.clouds.first(cloud);
  const auto tree = forest.tree(cloud);
  for (int level = 0; level < kLevelsOfABlock; ++level) {
    const int width = int(int64_t(tree.leaves) >> (above + level)), own = kBlockSize >> level;
    const int node = width + blockIdx.x % blocks_each * own + threadIdx.x;
    if (int(threadIdx.x) < own && node < 2 * width) {
      typename Forest<A>::Node made{{}, tree.count};
      const auto include = [&](const A* low, const A* high, int32_t index) {
        made.box.include(low, high), made.least_index = smaller(made.least_index, index);
      };
      if (node >= tree.leaves) {
        for (int at = tree.begin(node); at < tree.begin(node + 1); ++at) {
          const int32_t index = order[first + at];
          const A* point = forest.clouds.point(cloud, index);
          tree.points[at] = {{point[0], point[1], point[2]}, index};
          if (is_finite(point)) include(point, point, index);
        }
      } else {
        for (const auto* child : {tree.nodes + 2 * node, tree.nodes + 2 * node + 1}) {
          include(child->box.low, child->box.high, child->least_index);
        }
      }
      tree.nodes[node] = made;
    }
    __syncthreads();
  }
}

template <class A>
Forest<A> grow_forest(const Context& context, const CloudPairs<A>& clouds) {
  const int64_t total = clouds.batch * clouds.both,
                longest = larger(clouds.count(0), clouds.count(1));
  require(total <= INT32_MAX, "fewer than 2^31 points in all");
  // A small cloud needs few cells, and each 8 bits cost the sort a pass.
  const int cloud_bits = 64 - __builtin_clzll(2 * clouds.batch - 1);
  const int bits = smaller(longest <= 1 << 15 ? 11 : 21, (64 - cloud_bits) / 3);
  Forest<A> forest(clouds);
  Sorting sorting;
  Workspace workspace;
  sorting.reserve(context, workspace, int32_t(total), cloud_bits + 3 * bits);
  workspace.reserve(forest.points, total);
  workspace.reserve(forest.nodes, clouds.batch * forest.nodes_of_an_item());
  workspace.allocate(context);

  const unsigned count = unsigned(2 * clouds.batch);
  const Curve curve{bits, bits > 11 ? 32 : 4, unsigned(ceil_div(longest, Curve::kOfABlock)),
                    sorting.keys(), sorting.values()};
  const size_t bytes = kBlockSize / kWarpSize * sizeof(Box<A>);
  launch(context, curve_kernel<A>, {count * curve.blocks_each, kBlockSize, bytes}, clouds, curve);
  sorting.sort(context);
  const int64_t leaves = larger(forest.leaves_of_first, forest.leaves_of_second);
  for (int above = 0; leaves >> above > 0; above += kLevelsOfABlock) {
    const unsigned each = unsigned(ceil_div(leaves >> above, kBlockSize));
    launch(context, subtrees_kernel<A>, {count * each}, forest,
           static_cast<const int32_t*>(sorting.values()), above, each);
  }
  return forest;
}

}  // namespace gridkit
