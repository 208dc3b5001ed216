// The reduction kernels of either device. It is included once by each, after its own reduce() and
// Grouper.
#pragma once

#include "sparse/conv.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"

namespace gridkit {
namespace {

// Up to this many offsets, a window is summed in float32.
constexpr int kLargestShortWindow = 1024;

template <class R>
void reduce_by_target(const Context& context, const Grouping& grouping, SourceRows from, Out sizes,
                      const R& reducer) {
  if (reducer.size == 0 && !sizes.given()) return;
  Segments<typename R::A> lists{grouping, from, sizes.data<int64_t>(), reducer.channels};
  Workspace workspace;
  Grouper grouper(context, workspace, lists.grouping);
  lists.reserve(workspace, R::kHasWinners);
  workspace.allocate(context);
  grouper.group(context);
  for (lists.of_pieces = true; lists.wants_another_level(); ++lists.levels) {
    reduce(context, lists, reducer);
  }
  lists.of_pieces = false;
  reduce(context, lists, reducer);
}

struct WriteGrouping {
  Grouping grouping;
  int32_t* entries;
  int64_t* starts;

  GK_SHARED_FN void operator()(int64_t item) const {
    if (item < grouping.total) entries[item] = int32_t(grouping.entry_at(item));
    if (item < grouping.segments + 2) starts[item] = grouping.start(item);
  }
};

}  // namespace

void depthwise_forward(const Context& context, In features, In weight, In bias, const Map& map,
                       Out out) {
  with_float_type(features, [&](auto zero) {
    reduce(context, Windows{map}, Depthwise<decltype(zero)>(features, weight, bias, out));
  });
}

void pool_sum(const Context& context, In features, In table, In order, Out out) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const Windows windows{{table, order, features.shape[0]}};
    if (windows.map.offsets <= kLargestShortWindow) {
      reduce(context, windows, Sum<T>(features, {}, out));
    } else {
      reduce(context, windows, Sum<T, double>(features, {}, out));
    }
  });
}

void pool_max(const Context& context, In features, In table, In order, Out out, Out winners) {
  with_float_type(features, [&](auto zero) {
    reduce(context, Windows{{table, order, features.shape[0]}},
           Max<decltype(zero)>(features, out, winners));
  });
}

void pool_max_backward(const Context& context, In grad_out, In winners, In table, In order,
                       Out grad_features) {
  with_float_type(grad_out, [&](auto zero) {
    const MaxGradient<decltype(zero)> reducer(grad_out, winners, grad_features);
    reduce(context, Windows{{table, order, grad_out.shape[0]}}, reducer);
  });
}

void gather_rows(const Context& context, In values, In sources, int64_t each, In weights,
                 In divisors, Out out) {
  const Gathers lists{{sources, values, each}, out.shape[0], divisors.data<int64_t>()};
  require(sources.has_shape({lists.entries()}), "as many sources for each output row");
  require(!weights.given() || weights.has_shape({lists.entries()}), "a weight for each entry");
  require(!divisors.given() || divisors.has_shape({values.shape[0]}), "a divisor for each row");
  if (out.size() == 0) return;
  with_float_type(values, [&](auto zero) {
    reduce(context, lists, Sum<decltype(zero)>(values, weights, out));
  });
}

void sum_rows(const Context& context, In values, In sources, int64_t each, In targets, In weights,
              Out sizes, Out out) {
  const int64_t total = targets.given() ? targets.size() : values.shape[0];
  require(!sources.given() || sources.has_shape({total}), "a source for each entry");
  require(!weights.given() || weights.has_shape({total}), "a weight for each entry");
  with_float_type(values, [&](auto zero) {
    reduce_by_target(context, {targets, total, out.shape[0]}, {sources, values, each}, sizes,
                     Sum<decltype(zero), double>(values, weights, out));
  });
}

void max_rows(const Context& context, In values, In targets, Out out, Out winners) {
  with_float_type(values, [&](auto zero) {
    reduce_by_target(context, {targets, values.shape[0], out.shape[0]}, {{}, values, 1}, {},
                     Max<decltype(zero)>(values, out, winners));
  });
}

void group_rows(const Context& context, In targets, Out entries, Out starts) {
  Grouping grouping(targets, entries.size(), starts.size() - 2);
  Workspace workspace;
  Grouper grouper(context, workspace, grouping);
  workspace.allocate(context);
  grouper.group(context);
  for_each(context, larger(entries.size(), starts.size()),
           WriteGrouping{grouping, entries.data<int32_t>(), starts.data<int64_t>()});
}

}  // namespace gridkit
