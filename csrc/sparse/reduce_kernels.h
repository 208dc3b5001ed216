// The reduction kernels of either device. It is included once by each, after its own reduce().
#pragma once

#include "sparse/conv.h"
#include "sparse/kernels.h"
#include "sparse/reduce.h"

namespace gridkit {

void depthwise_forward(const Context& context, In features, In weight, In bias, const Map& map,
                       Out out) {
  with_float_type(features, [&](auto zero) {
    reduce(context, Windows{map}, Depthwise<decltype(zero)>(features, weight, bias, out));
  });
}

void pool_sum(const Context& context, In features, In table, In order, Out out) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    reduce(context, Windows{{table, order, features.shape[0]}}, Sum<T, T>(features, {}, out));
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
  require(!weights.given() || weights.has_shape({rows.size()}), "a weight for each entry");
  with_float_type(values, [&](auto zero) {
    using T = decltype(zero);
    reduce(context, Segments(rows, starts, values.shape[0]), Sum<T, Wide<T>>(values, weights, out));
  });
}

void segment_max(const Context& context, In values, In rows, In starts, Out out, Out winners) {
  with_float_type(values, [&](auto zero) {
    reduce(context, Segments(rows, starts, values.shape[0]),
           Max<decltype(zero)>(values, out, winners));
  });
}

}  // namespace gridkit
