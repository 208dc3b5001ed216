// Normalisation of rows [N, C], for either device. The file that includes this defines
// for_items, fresh, GK_LANES and kBlock: how many channels of a run of rows make one item of work.
#pragma once

#include "sparse/kernels.h"

namespace gridkit {
namespace {

// Each run of rows is summed apart, and the runs are added in order in float64. So no sum depends
// on the threads, and none grows long in float32. gridkit/sparse/_ops/norm.py has the same number.
constexpr int64_t kRun = 256;

// Some channels of one run.
struct Patch {
  int64_t run, begin, end;  // The last two are rows.
  int64_t first;
  int width;
};

struct Patches {
  int64_t rows, channels;

  explicit Patches(In features) : rows(features.shape[0]), channels(features.shape[1]) {
    require(features.rank == 2, "features [N, C]");
  }

  GK_SHARED_FN int64_t runs() const { return ceil_div(rows, kRun); }
  GK_SHARED_FN int64_t blocks() const { return ceil_div(channels, kBlock); }
  int64_t count() const { return runs() * blocks(); }

  GK_SHARED_FN Patch operator[](int64_t item) const {
    const int64_t run = item / blocks(), first = item % blocks() * kBlock;
    return {run, run * kRun, smaller(rows, (run + 1) * kRun), first,
            int(smaller<int64_t>(kBlock, channels - first))};
  }

  void require_partials(In partials, int64_t each) const {
    require(partials.has_shape({runs(), each, channels}), "partial sums for each run of 256 rows");
  }
};

template <class A>
struct Two {
  A first, second;

  GK_SHARED_FN Two operator+(Two other) const {
    return {first + other.first, second + other.second};
  }
};

// For each channel of the patch, sums both halves of term(element, channel) over its rows.
template <class A, class Term>
GK_SHARED_FN void sum_rows(const Patch& patch, int64_t channels, const Term& term, A* firsts,
                           A* seconds) {
  for (int c = 0; c < patch.width; ++c) firsts[c] = seconds[c] = 0;
  // Four rows at a time, or storing the sums would cost more than reading the rows.
  int64_t row = patch.begin;
  for (; row + 4 <= patch.end; row += 4) {
    const int64_t at = row * channels + patch.first;
    GK_INDEPENDENT
    for (int c = 0; c < patch.width; ++c) {
      const Two<A> sum = (term(at + c, c) + term(at + channels + c, c)) +
                         (term(at + 2 * channels + c, c) + term(at + 3 * channels + c, c));
      firsts[c] += sum.first, seconds[c] += sum.second;
    }
  }
  for (; row < patch.end; ++row) {
    const int64_t at = row * channels + patch.first;
    GK_INDEPENDENT
    for (int c = 0; c < patch.width; ++c) {
      const Two<A> one = term(at + c, c);
      firsts[c] += one.first, seconds[c] += one.second;
    }
  }
}

// For each run: a centre near its mean, the sum of its rows' distances from that, and the sum of
// their squares. The squares of the values themselves would cancel if the mean is large.
template <class T, class A = Wide<T>>
struct RunMoments {
  Patches patches;
  const T* features;
  A* partials;

  GK_SHARED_FN void operator()(int64_t item) const {
    const Patch patch = patches[item];
    A* centres = partials + patch.run * 3 * patches.channels + patch.first;
    A *sums = centres + patches.channels, *squares = sums + patches.channels;
    const T* values = features;
    const auto distance = [=](int64_t at, int c) {
      const A from_centre = widen(values[at]) - centres[c];
      return Two<A>{from_centre, from_centre * from_centre};
    };
    const T* first_row = values + patch.begin * patches.channels + patch.first;
    for (int c = 0; c < patch.width; ++c) centres[c] = widen(first_row[c]);
    sum_rows(patch, patches.channels, distance, sums, squares);
    // The first row may be an outlier, so the centre moves to the mean that it gave.
    for (int c = 0; c < patch.width; ++c) centres[c] += sums[c] / A(patch.end - patch.begin);
    sum_rows(patch, patches.channels, distance, sums, squares);
  }
};

template <class A>
struct MergeMoments {
  Patches patches;
  const A* partials;
  A *means, *variances;

  GK_SHARED_FN void operator()(int64_t channel) const {
    const int64_t step = patches.channels;
    double total = 0, spread = 0;
    for (int64_t run = 0; run < patches.runs(); ++run) {
      const A* of_run = partials + run * 3 * step + channel;
      total += rows_in(run) * of_run[0] + of_run[step];
    }
    const double mean = total / patches.rows;
    for (int64_t run = 0; run < patches.runs(); ++run) {
      const A* of_run = partials + run * 3 * step + channel;
      const double shift = of_run[0] - mean;
      spread += of_run[2 * step] + shift * (2.0 * of_run[step] + rows_in(run) * shift);
    }
    means[channel] = A(mean), variances[channel] = A(larger(spread, 0.0) / patches.rows);
  }

  GK_SHARED_FN double rows_in(int64_t run) const {
    return double(smaller(kRun, patches.rows - run * kRun));
  }
};

// What the forward and the backward pass share. Both compute the output in the same steps, so
// they agree on where the ReLU cut it off.
template <class T, class A = Wide<T>>
struct Normalised {
  Patches patches;
  const T* features;
  const A *means, *scales, *biases;
  A cut;  // Outputs up to this become zero. None compares with a NaN.

  Normalised(In features, In mean, In scale, In bias, bool relu)
      : patches(features),
        features(features.data<T>()),
        means(mean.data<A>()),
        scales(scale.data<A>()),
        biases(bias.data<A>()),
        cut(relu ? A(0) : A(NAN)) {
    const int64_t channels = patches.channels;
    require(mean.has_shape({channels}) && scale.has_shape({channels}) && bias.has_shape({channels}),
            "statistics and parameters [C] for features [N, C]");
  }

  GK_SHARED_FN A centred(int64_t at, int64_t c) const { return widen(features[at]) - means[c]; }
  GK_SHARED_FN A output(A centred, int64_t c) const {
    return rounded_product(centred, scales[c]) + biases[c];
  }
  // `value` where the ReLU lets the output pass, as it does a NaN, and otherwise zero.
  GK_SHARED_FN A gated(A value, A output) const { return output <= cut ? A(0) : value; }
};

// Calls step(element, channel) for each element of a patch.
template <class Step>
GK_SHARED_FN void for_patch(const Patches& patches, int64_t item, const Step& step) {
  const Patch patch = patches[item];
  for (int64_t row = patch.begin; row < patch.end; ++row) {
    GK_INDEPENDENT
    for (int64_t c = patch.first; c < patch.first + patch.width; ++c)
      step(row * patches.channels + c, c);
  }
}

template <class T, class A = Wide<T>>
struct Normalise {
  Normalised<T> of;
  T* out;

  GK_SHARED_FN void operator()(int64_t item) const {
    for_patch(of.patches, item, [*this](int64_t at, int64_t c) {
      const A value = of.output(of.centred(at, c), c);
      out[at] = narrow<T>(of.gated(value, value));
    });
  }
};

// For each run, the sums of the gradient and of its products with the centred features.
template <class T, class A = Wide<T>>
struct RunGradients {
  Normalised<T> of;
  const T* grad_out;
  A* partials;

  GK_SHARED_FN void operator()(int64_t item) const {
    const Patch patch = of.patches[item];
    const int64_t channels = of.patches.channels, first = patch.first;
    const auto term = [*this, first](int64_t at, int c) {
      const A centred = of.centred(at, first + c);
      const A gradient = of.gated(widen(grad_out[at]), of.output(centred, first + c));
      return Two<A>{gradient, gradient * centred};
    };
    A* sums = partials + patch.run * 2 * channels + first;
    sum_rows(patch, channels, term, sums, sums + channels);
  }
};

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

template <class T, class A = Wide<T>>
struct FeatureGradient {
  Normalised<T> of;
  const T* grad_out;
  const A *levels, *slopes;
  T* grad_features;

  GK_SHARED_FN void operator()(int64_t item) const {
    for_patch(of.patches, item, [*this](int64_t at, int64_t c) {
      const A centred = of.centred(at, c);
      const A gradient = of.gated(widen(grad_out[at]), of.output(centred, c));
      // With running statistics there is no slope, and an infinite feature must not make a NaN.
      const A slope = slopes[c], tilt = slope == 0 ? A(0) : centred * slope;
      grad_features[at] = narrow<T>((gradient - levels[c] - tilt) * of.scales[c]);
    });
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
  Patches patches;
  const A *grad_out, *features, *means, *scales, *weights;
  A *partials, *grad_features;

  GK_SHARED_FN void operator()(int64_t run) const {
    const int64_t channels = patches.channels;
    const A share = 1 / A(channels);
    A *for_bias = partials + run * 2 * channels, *for_weight = for_bias + channels;
    for (int64_t c = 0; c < channels; ++c) for_bias[c] = for_weight[c] = 0;
    for (int64_t row = run * kRun; row < smaller(patches.rows, (run + 1) * kRun); ++row) {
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

void batch_statistics(const Context& context, In features, Out partials, Out mean, Out variance) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    using A = Wide<T>;
    const Patches patches(features);
    patches.require_partials(partials, 3);
    for_items(context, patches.count(), features.size(),
              RunMoments<T>{patches, features.data<T>(), partials.data<A>()});
    for_items(context, patches.channels, partials.size(),
              MergeMoments<A>{patches, partials.data<A>(), mean.data<A>(), variance.data<A>()});
  });
}

void batch_norm(const Context& context, In features, In mean, In scale, In bias, bool relu,
                Out out) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    const Normalised<T> of(features, mean, scale, bias, relu);
    for_items(context, of.patches.count(), features.size(), Normalise<T>{of, fresh<T>(out)});
  });
}

void batch_norm_sums(const Context& context, In grad_out, In features, In mean, In scale, In bias,
                     bool relu, Out partials, Out sums) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    using A = Wide<T>;
    const Normalised<T> of(features, mean, scale, bias, relu);
    const Patches& patches = of.patches;
    require(grad_out.has_shape({patches.rows, patches.channels}),
            "a gradient of the features' shape");
    patches.require_partials(partials, 2);
    for_items(context, patches.count(), features.size(),
              RunGradients<T>{of, grad_out.data<T>(), partials.data<A>()});
    for_items(context, sums.size(), partials.size(),
              AddRuns<A>{partials.data<A>(), patches.runs(), sums.size(), sums.data<A>()});
  });
}

void batch_norm_backward(const Context& context, In grad_out, In features, In mean, In scale,
                         In bias, bool relu, In level, In slope, Out grad_features) {
  with_float_type(features, [&](auto zero) {
    using T = decltype(zero);
    using A = Wide<T>;
    const Normalised<T> of(features, mean, scale, bias, relu);
    const Patches& patches = of.patches;
    require(grad_out.has_shape({patches.rows, patches.channels}),
            "a gradient of the features' shape");
    require(level.has_shape({patches.channels}) && slope.has_shape({patches.channels}),
            "a level and a slope for each channel");
    for_items(context, patches.count(), features.size(),
              FeatureGradient<T>{of, grad_out.data<T>(), level.data<A>(), slope.data<A>(),
                                 fresh<T>(grad_features)});
  });
}

void layer_norm_backward(const Context& context, In grad_out, In features, In mean, In scale,
                         In weight, Out partials, Out sums, Out grad_features) {
  with_wide_type(features, [&](auto zero) {
    using A = decltype(zero);
    const Patches patches(features);
    require(grad_out.has_shape({patches.rows, patches.channels}),
            "a gradient of the features' shape");
    require(mean.has_shape({patches.rows, 1}) && scale.has_shape({patches.rows, 1}) &&
                weight.has_shape({patches.channels}),
            "statistics [N, 1] and a weight [C] for features [N, C]");
    patches.require_partials(partials, 2);
    for_items(context, patches.runs(), features.size(),
              LayerGradients<A>{patches, grad_out.data<A>(), features.data<A>(), mean.data<A>(),
                                scale.data<A>(), weight.data<A>(), partials.data<A>(),
                                fresh<A>(grad_features)});
    for_items(context, sums.size(), partials.size(),
              AddRuns<A>{partials.data<A>(), patches.runs(), sums.size(), sums.data<A>()});
  });
}

}  // namespace gridkit
