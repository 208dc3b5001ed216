// A k-d tree of a cloud's finite points, for the CPU's nearest-point search.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "common/interrupt.h"
#include "grid/nearest.h"

namespace gridkit {

template <class A>
class KdTree {
 public:
  struct Point {
    A at[3];
    int32_t index;  // In the cloud.
  };

  struct Node {
    Box<A> box;
    int32_t begin, end;  // Its points. A leaf has them in the order of their indices.
    int32_t least_index;
    int32_t children;  // The first of two, or 0 for a leaf.
  };

  std::vector<Point> points;
  std::vector<Node> nodes;  // The root comes first. There is none without points.

  void build(const A* cloud, int32_t count, int leaf_size) {
    points.reserve(count);
    for (int32_t index = 0; index < count; ++index) {
      stop_if_interrupted(index);
      const A* at = cloud + 3 * int64_t(index);
      if (is_finite(at)) points.push_back({{at[0], at[1], at[2]}, index});
    }
    if (points.empty()) return;
    const std::unique_ptr<Point[]> spare(new Point[points.size()]);
    // Not a recursion: a cloud with points at every scale makes a tree thousands of levels deep.
    std::vector<int32_t> waiting{add_node(0, int32_t(points.size()))};
    while (!waiting.empty()) {
      const int32_t node = waiting.back();
      waiting.pop_back();
      if (nodes[node].end - nodes[node].begin <= leaf_size || !split(node, spare.get())) continue;
      waiting.push_back(nodes[node].children + 1);
      waiting.push_back(nodes[node].children);
    }
  }

 private:
  int32_t add_node(int32_t begin, int32_t end) {
    stop_if_interrupted();
    Box<A> box;
    for (int32_t p = begin; p < end; ++p) box.include(points[p].at, points[p].at);
    nodes.push_back({box, begin, end, points[begin].index, 0});
    return int32_t(nodes.size() - 1);
  }

  // Halves the longest side of the box, which soon sets outliers and clusters apart. Returns false
  // if all the points are in one place. The node then keeps only the first, which wins every tie.
  bool split(int32_t node, Point* spare) {
    const Node whole = nodes[node];
    const A *low = whole.box.low, *high = whole.box.high;
    int axis = 0;
    for (int other : {1, 2}) {
      if (high[other] - low[other] > high[axis] - low[axis]) axis = other;
    }
    if (low[axis] == high[axis]) {
      nodes[node].end = whole.begin + 1;
      return false;
    }
    // Neither half may be empty, even if no number lies between the ends.
    const A middle = low[axis] / 2 + high[axis] / 2;
    const A cut = low[axis] <= middle && middle < high[axis] ? middle : low[axis];
    const int32_t border = partition(whole, axis, cut, spare);
    const int32_t children = add_node(whole.begin, border);
    add_node(border, whole.end);
    nodes[node].children = children;
    return true;
  }

  // As std::stable_partition, but without its branch, which is mispredicted for half of the points.
  int32_t partition(const Node& node, int axis, A cut, Point* spare) {
    Point* const all = points.data();
    Point *lower = all + node.begin, *upper = spare;
    for (int32_t p = node.begin, end = node.end; p < end; ++p) {
      stop_if_interrupted(p);
      const bool is_lower = all[p].at[axis] <= cut;
      *lower = *upper = all[p];
      lower += is_lower;
      upper += !is_lower;
    }
    std::copy(spare, upper, lower);
    return int32_t(lower - all);
  }
};

}  // namespace gridkit
