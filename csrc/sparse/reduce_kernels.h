// The reduction kernels of either device. It is included once by each, after its own reduce().
#pragma once

#include "sparse/conv.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"

namespace gridkit {

// Up to this many offsets, a window is summed in float32.
constexpr int kLargestShortWindow = 1024;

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
      reduce(context, windows, Sum<T, T>(features, {}, out));
    } else {
      reduce(context, windows, Sum<T, T, double>(features, {}, out));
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

void segment_sum(const Context& context, In values, In rows, In weights, In starts, Out out) {
  const Segments segments(rows, starts, values.shape[0]);
  require(!weights.given() || weights.has_shape({segments.entries()}), "a weight for each entry");
  with_float_type(values, [&](auto zero) {
    using T = decltype(zero);
    if (out.dtype == DType::float64) {
      reduce(context, segments, Sum<T, double>(values, weights, out));
    } else {
      reduce(context, segments, Sum<T, Wide<T>>(values, weights, out));
    }
  });
}

void add_pieces(const Context& context, In sums, In starts, In divisors, Out out) {
  const Segments segments({}, starts, sums.shape[0]);
  require(!divisors.given() || divisors.has_shape({segments.count()}),
          "a divisor for each segment");
  if (sums.dtype != DType::float64) {
    return reduce(context, segments, Total<float, float>(sums, divisors, out));
  }
  with_wide_type(out, [&](auto zero) {
    reduce(context, segments, Total<double, decltype(zero)>(sums, divisors, out));
  });
}

void segment_max(const Context& context, In values, In rows, In starts, Out out, Out winners) {
  with_float_type(values, [&](auto zero) {
    reduce(context, Segments(rows, starts, values.shape[0]),
           Max<decltype(zero)>(values, out, winners));
  });
}

}  // namespace gridkit
