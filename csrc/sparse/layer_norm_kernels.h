// The gradients of a layer normalisation, for either device. The file that includes this defines
// for_items, fresh, GK_INDEPENDENT and GK_LANES.
#pragma once

#include "common/workspace.h"
#include "sparse/kernels.h"
#include "sparse/norm.h"

namespace gridkit {
namespace {

template <class A>
struct AddRuns {
  const A* partials;
  int64_t runs, size;
  A* sums;

  GK_SHARED_FN void operator()(int64_t element) const {
    double total = 0;
    for (int64_t run = 0; run < runs; ++run) total += partials[run * size + element];
    sums[element] = A(total);
  }
};

// Sums both halves of term(channel) in separate lanes, which lets the loop vectorise.
template <class A, class Term>
GK_SHARED_FN Two<A> sum_channels(int64_t channels, const Term& term) {
  constexpr int kLanes = 8;
  A firsts[kLanes] = {}, seconds[kLanes] = {};
  int64_t c = 0;
  for (; c + kLanes <= channels; c += kLanes) {
    GK_LANES
    for (int lane = 0; lane < kLanes; ++lane) {
      const Two<A> one = term(c + lane);
      firsts[lane] += one.first, seconds[lane] += one.second;
    }
  }
  const auto half = [](const A* four) { return (four[0] + four[2]) + (four[1] + four[3]); };
  Two<A> total{half(firsts) + half(firsts + 4), half(seconds) + half(seconds + 4)};
  for (; c < channels; ++c) total = total + term(c);
  return total;
}

// For one run of a layer normalisation: its rows' gradients, and its sums for the parameters'.
template <class A>
struct LayerGradients {
  int64_t rows, channels;
  const A *grad_out, *features, *means, *scales, *weights;
  A *partials, *grad_features;

  GK_SHARED_FN void operator()(int64_t run) const {
    const int64_t channels = this->channels;
    const A share = 1 / A(channels);
    A *for_bias = partials + run * 2 * channels, *for_weight = for_bias + channels;
    for (int64_t c = 0; c < channels; ++c) for_bias[c] = for_weight[c] = 0;
    for (int64_t row = run * kRun; row < smaller(rows, (run + 1) * kRun); ++row) {
      const A *g = grad_out + row * channels, *x = features + row * channels, *w = weights;
      const A mean = means[row], scale = scales[row];
      const Two<A> sums = sum_channels<A>(
          channels, [=](int64_t c) { return Two<A>{g[c] * w[c], g[c] * w[c] * (x[c] - mean)}; });
      const A level = sums.first * share, slope = sums.second * scale * share;
      GK_INDEPENDENT
      for (int64_t c = 0; c < channels; ++c) {
        const A normalised = (x[c] - mean) * scale;
        for_bias[c] += g[c], for_weight[c] += g[c] * normalised;
        grad_features[row * channels + c] = (g[c] * w[c] - level - normalised * slope) * scale;
      }
    }
  }
};

}  // namespace

void layer_norm_backward(const Context& context, In grad_out, In features, In mean, In scale,
                         In weight, Out sums, Out grad_features) {
  with_wide_type(features, [&](auto zero) {
    using A = decltype(zero);
    const int64_t rows = features.shape[0], channels = features.shape[1];
    require(features.rank == 2 && grad_out.has_shape({rows, channels}),
            "features [N, C] and a gradient of their shape");
    require(mean.has_shape({rows, 1}) && scale.has_shape({rows, 1}) && weight.has_shape({channels}),
            "statistics [N, 1] and a weight [C] for features [N, C]");
    const int64_t runs = ceil_div(rows, kRun);
    A* partials;
    Workspace workspace;
    workspace.reserve(partials, runs * sums.size());
    workspace.allocate(context);
    for_items(
        context, runs, features.size(),
        LayerGradients<A>{rows, channels, grad_out.data<A>(), features.data<A>(), mean.data<A>(),
                          scale.data<A>(), weight.data<A>(), partials, fresh<A>(grad_features)});
    for_items(context, sums.size(), runs * sums.size(),
              AddRuns<A>{partials, runs, sums.size(), sums.data<A>()});
  });
}

}  // namespace gridkit
