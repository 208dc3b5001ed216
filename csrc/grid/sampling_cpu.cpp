#include <algorithm>
#include <vector>

#include "grid/kernels.h"
#include "grid/lattice_cpu.h"
#include "grid/sampling.h"

namespace gridkit {
namespace {

// A task takes this many channels of one cloud. Where the points cover much of the volume, it
// works on a channels-last tile of them, so that a vertex is one vector and not 16 cache lines.
constexpr int kLanes = 16;

struct ChannelGroup {
  int64_t item, first;
  int lanes;
  bool tiled;
};

template <class Body>
void for_each_group(const Context& context, const Neighborhoods& op, const Body& body) {
  const int64_t groups = ceil_div(op.channels, kLanes);
  const int64_t reads = op.count * op.width() * op.width() * op.width();
  const int64_t work = op.batch * op.channels * (reads + op.volume.size() / 8);
  parallel_tasks(threads_for(context, work), op.batch * groups, [&](int64_t task) {
    const int64_t first = task % groups * kLanes;
    const int lanes = int(smaller<int64_t>(kLanes, op.channels - first));
    body(ChannelGroup{task / groups, first, lanes, lanes > 3 && 4 * reads >= op.volume.size()});
  });
}

// Calls body(sample, vertex) for each vertex of the boxes of the cloud's points, and after(site)
// after each point. vertex is -1 outside the volume.
template <class Body, class After>
void for_each_sample(const Neighborhoods op, const ChannelGroup group, const Body& body,
                     const After& after) {
  const int64_t start = group.item * op.count;
  for (int64_t point = start; point < start + op.count; ++point) {
    // One wide box is as much work as thousands of the usual ones.
    op.width() > 8 ? stop_if_interrupted() : stop_if_interrupted(point);
    const Site<float> site = op.locate(point);
    int64_t sample = op.row(point, 0, 0, 0) + group.first;
    for (int v0 = site.v0; v0 < site.v0 + op.width(); ++v0) {
      for (int v1 = site.v1; v1 < site.v1 + op.width(); ++v1) {
        for (int v2 = site.v2; v2 < site.v2 + op.width(); ++v2, sample += op.channels) {
          const bool present = site.active && op.volume.contains(v0, v1, v2);
          body(sample, present ? op.volume.index(v0, v1, v2) : -1);
        }
      }
    }
    after(site);
  }
}

// A full group gets a loop of fixed length, which compiles to whole vectors.
template <class Body>
inline void for_each_lane(int lanes, const Body& body) {
  if (lanes == kLanes) {
    GK_INDEPENDENT
    for (int lane = 0; lane < kLanes; ++lane) body(lane);
  } else {
    for (int lane = 0; lane < lanes; ++lane) body(lane);
  }
}

// Calls body(in_planes, in_tile) for each element, a cache-sized piece at a time.
template <class Body>
void transpose(int64_t vertices, int lanes, const Body& body) {
  for (int64_t begin = 0; begin < vertices; begin += 64) {
    stop_if_interrupted(begin / 64);
    for (int lane = 0; lane < lanes; ++lane) {
      for (int64_t vertex = begin; vertex < smaller(vertices, begin + 64); ++vertex) {
        body(lane * vertices + vertex, vertex * kLanes + lane);
      }
    }
  }
}

template <class T>
void sample(const Neighborhoods& op, const ChannelGroup group, const T* features, T* samples) {
  const int64_t vertices = op.volume.size();
  const T* planes = features + op.plane(group.item, group.first);
  std::vector<T> storage(group.tiled ? vertices * kLanes : 0);
  T* tile = storage.data();
  if (group.tiled) {
    transpose(vertices, group.lanes, [=](int64_t from, int64_t to) { tile[to] = planes[from]; });
  }
  const auto copy = [=](int64_t sample, int64_t vertex) {
    T* out = samples + sample;
    if (vertex < 0) {
      for_each_lane(group.lanes, [=](int lane) { out[lane] = T{}; });
    } else if (group.tiled) {
      for_each_lane(group.lanes, [=](int lane) { out[lane] = tile[vertex * kLanes + lane]; });
    } else {
      for_each_lane(group.lanes, [=](int lane) { out[lane] = planes[lane * vertices + vertex]; });
    }
  };
  for_each_sample(op, group, copy, [](const Site<float>&) {});
}

template <class T>
void accumulate(const SamplingGradient<T>& op, const ChannelGroup group, Wide<T>* grad_features) {
  using A = Wide<T>;
  const int64_t vertices = op.volume.size();
  A* planes = grad_features + op.plane(group.item, group.first);
  std::vector<A> storage(group.tiled ? vertices * kLanes : 0);
  A* tile = storage.data();
  if (!group.tiled) fill_long(planes, group.lanes * vertices, A(0));
  const auto add = [=](int64_t sample, int64_t vertex) {
    if (vertex < 0) return;
    const T* in = op.grad_samples + sample;
    if (group.tiled) {
      for_each_lane(group.lanes,
                    [=](int lane) { tile[vertex * kLanes + lane] += widen(in[lane]); });
    } else {
      for_each_lane(group.lanes,
                    [=](int lane) { planes[lane * vertices + vertex] += widen(in[lane]); });
    }
  };
  const Slab<A> in_tile{tile, group.lanes, kLanes, 1, 0, op.volume.n0};
  const Slab<A> in_planes{planes, group.lanes, 1, vertices, 0, op.volume.n0};
  Spills<A> spills(op, group.tiled ? in_tile : in_planes);
  for_each_sample(op, group, add, [&spills, bricks = Bricks(op)](const Site<float>& site) {
    const int64_t brick = site.active ? bricks.of(site) : -1;
    spills.count(&brick, 1);
  });
  spills.put_back();
  if (group.tiled) {
    transpose(vertices, group.lanes, [=](int64_t to, int64_t from) { planes[to] = tile[from]; });
  }
}

}  // namespace

void sampling_keys(const Context& context, In points, int scale, int neighborhood, Out keys) {
  write_keys(context, Neighborhoods(points, 0, {scale, scale, scale}, neighborhood), keys);
}

void sampling_forward(const Context& context, In points, In features, int neighborhood,
                      Out samples) {
  const Neighborhoods op(points, features.shape[1], Volume::of(features), neighborhood);
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    T* out = fresh<T>(samples);
    for_each_group(context, op,
                   [&](ChannelGroup group) { sample(op, group, features.data<T>(), out); });
  });
}

void sampling_backward(const Context& context, In points, In grad_samples, int neighborhood, In, In,
                       Out, Out grad_features) {
  with_float_type(grad_samples, [&](auto zero) {
    using T = decltype(zero);
    const SamplingGradient<T> op(points, grad_samples, neighborhood, grad_features);
    Wide<T>* out = fresh<Wide<T>>(grad_features);
    for_each_group(context, op, [&](ChannelGroup group) { accumulate(op, group, out); });
  });
}

}  // namespace gridkit
