#include "common/parallel.h"
#include "common/simd.h"
#include "grid/kernels.h"
#include "grid/nearest.h"
#include "grid/tree_cpu.h"

namespace gridkit {
namespace {

constexpr int kVectors = kVectorRegisters / 8;
// Only the least distance is kept within a run of points, and the best run is searched again.
constexpr int kRun = 32;
// A point costs the trees as much time as about this many pairs cost the plain search.
constexpr int kPairsPerPoint = 640;
constexpr int kLeaf = 64;

// One direction: the first cloud of each item searches the second, or the reverse.
template <class A>
struct NearestSearch {
  CloudPairs<A> clouds;
  int side;
  int64_t batch = clouds.batch, count = clouds.count(side), candidates = clouds.count(1 - side);

  const A* queries(int64_t item) const { return clouds.point(2 * item + side, 0); }
  const A* points(int64_t item) const { return clouds.point(2 * item + 1 - side, 0); }
  // Until the search ends, these count within the other cloud.
  int64_t* nearest(int64_t item) const { return clouds.nearest + clouds.first(2 * item + side); }
};

// Each lane holds a query.
template <class A>
void search_block(const NearestSearch<A>& op, int64_t item, int64_t first) {
  using Vector = typename Simd<A>::Vector;
  using Indices = decltype(Vector{} < Vector{});
  constexpr int kLanes = Simd<A>::kLanes;
  const A* queries = op.queries(item) + 3 * first;
  const A* points = op.points(item);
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
    stop_if_interrupted(run);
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
    op.nearest(item)[first + q] = point;
  }
}

template <class A>
void search_all_pairs(const Context& context, const NearestSearch<A>& op) {
  constexpr int kBlock = kVectors * Simd<A>::kLanes;
  const int64_t blocks = ceil_div(op.count, kBlock);
  parallel_ranges(context, op.batch * blocks, op.candidates, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) search_block(op, at / blocks, at % blocks * kBlock);
  });
}

// Takes a vector of queries that lie close together through the tree, one in each lane.
template <class A>
class TreeSearch {
 public:
  using Point = typename KdTree<A>::Point;
  static constexpr int kLanes = Simd<A>::kLanes;

  explicit TreeSearch(const KdTree<A>& tree) : tree_(tree) {}

  // Writes nearest[query.index] for up to kLanes queries.
  void answer(const Point* queries, int count, int64_t* nearest) {
    Vector x, y, z;
    for (int lane = 0; lane < kLanes; ++lane) {
      const A* at = queries[smaller(lane, count - 1)].at;
      x[lane] = at[0], y[lane] = at[1], z[lane] = at[2];
    }
    // Padding, or a prediction that has collapsed, asks the same many times over.
    if (lanes_where((x != x_) | (y != y_) | (z != z_)) != 0) {
      x_ = x, y_ = y, z_ = z;
      search();
    }
    for (int lane = 0; lane < count; ++lane) nearest[queries[lane].index] = best_.index[lane];
  }

 private:
  using Node = typename KdTree<A>::Node;
  using Vector = typename Simd<A>::Vector;
  using Indices = decltype(Vector{} < Vector{});
  using Matches = Match<Vector, Indices>;

  Matches bound(const Node& node) const {
    return {node.box.least_distance(x_, y_, z_), Indices{} + node.least_index};
  }

  void search() {
    best_ = {Vector{} + A(INFINITY), Indices{}};
    waiting_.assign(1, &tree_.nodes[0]);
    for (int64_t step = 0; !waiting_.empty(); ++step) {
      stop_if_interrupted(step);
      const Node* node = waiting_.back();
      waiting_.pop_back();
      if (lanes_where(bound(*node).beats(best_)) == 0) continue;
      while (node != nullptr && node->children != 0) node = descend(*node);
      if (node != nullptr) scan(*node);
    }
  }

  // The child to enter now, or null. If both may hold a better point, the other one waits.
  const Node* descend(const Node& node) {
    const Node *one = &tree_.nodes[node.children], *other = one + 1;
    const Matches to_one = bound(*one), to_other = bound(*other);
    const uint32_t want_one = lanes_where(to_one.beats(best_));
    const uint32_t want_other = lanes_where(to_other.beats(best_));
    if (want_one == 0) return want_other == 0 ? nullptr : other;
    if (want_other == 0) return one;
    const uint32_t voters = want_one | want_other;
    const uint32_t for_other = voters & lanes_where(to_other.beats(to_one));
    if (2 * __builtin_popcount(for_other) > __builtin_popcount(voters)) std::swap(one, other);
    waiting_.push_back(other);
    return one;
  }

  void scan(const Node& leaf) {
    Matches found{Vector{} + A(INFINITY), Indices{}};
    for (int32_t p = leaf.begin; p < leaf.end; ++p) {
      const Point& point = tree_.points[p];
      const Vector distance = squared_distance(x_, y_, z_, point.at);
      found.index = distance < found.distance ? Indices{} + point.index : found.index;
      found.distance = distance < found.distance ? distance : found.distance;
    }
    const Indices better = found.beats(best_);
    best_ = {better ? found.distance : best_.distance, better ? found.index : best_.index};
  }

  const KdTree<A>& tree_;
  Vector x_ = Vector{} + A(NAN), y_{}, z_{};  // No query equals these first ones.
  Matches best_{};
  std::vector<const Node*> waiting_;
};

template <class A>
void search_trees(const Context& context, const NearestSearch<A>& op) {
  constexpr int kLanes = Simd<A>::kLanes;
  // The queries get a tree only for its order, in which neighbours follow each other.
  std::vector<KdTree<A>> queries(op.batch), points(op.batch);
  parallel_tasks(context.threads, 2 * op.batch, [&](int64_t task) {
    const int64_t item = task / 2;
    if (task % 2 == 0) {
      points[item].build(op.points(item), int32_t(op.candidates), kLeaf);
    } else {
      queries[item].build(op.queries(item), int32_t(op.count), 2 * kLanes);
      // The answer for a query that is not finite, or if no point is.
      fill_long<int64_t>(op.nearest(item), op.count, 0);
    }
  });
  // Few tasks, as each searches anew for a query that the one before it has just answered.
  const int64_t per_task =
      larger<int64_t>(256, op.count / kLanes / (16 * context.threads) * kLanes);
  const int64_t tasks = ceil_div(op.count, per_task);
  parallel_tasks(context.threads, op.batch * tasks, [&](int64_t task) {
    const int64_t item = task / tasks, begin = task % tasks * per_task;
    if (points[item].nodes.empty()) return;
    const auto& sorted = queries[item].points;
    const int64_t end = smaller<int64_t>(sorted.size(), begin + per_task);
    TreeSearch<A> search(points[item]);
    for (int64_t first = begin; first < end; first += kLanes) {
      stop_if_interrupted();
      const int count = int(smaller<int64_t>(kLanes, end - first));
      search.answer(&sorted[first], count, op.nearest(item));
    }
  });
}

template <class A>
bool trees_pay(const NearestSearch<A>& op) {
  const double queries = op.count, points = op.candidates;
  return queries * points > kPairsPerPoint * (queries + points) &&
         larger(op.count, op.candidates) <= INT32_MAX;
}

}  // namespace

void nearest_points(const Context& context, In a, In b, bool, Out nearest, Out there, Out back) {
  with_wide_type(a, [&](auto zero) {
    const CloudPairs<decltype(zero)> clouds(a, b, nearest, there, back);
    for (const int side : {0, 1}) {
      const NearestSearch<decltype(zero)> op{clouds, side};
      trees_pay(op) ? search_trees(context, op) : search_all_pairs(context, op);
      for_each(context, op.batch * op.count, [=](int64_t at) {
        const int64_t item = at / op.count, query = at - item * op.count;
        clouds.answer(2 * item + side, query, op.nearest(item)[query]);
      });
    }
  });
}

}  // namespace gridkit
