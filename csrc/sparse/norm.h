// Batch normalisation of rows [N, C]: what both devices compute alike. See "Batch normalisation" in
// docs/kernels.md.
#pragma once

#include "common/workspace.h"

namespace gridkit {

// On the CPU, each run of so many rows is summed apart, and the runs are added in float64. So no
// sum depends on the threads, and none grows long in float32.
constexpr int64_t kRun = 256;

template <class A>
struct Two {
  A first, second;

  GK_SHARED_FN Two operator+(Two other) const {
    return {first + other.first, second + other.second};
  }
};

// An optional array [C], in T or in its wide type.
template <class T>
struct PerChannel {
  void* address;
  bool is_wide;

  PerChannel(In values, int64_t channels)
      : address(values.address), is_wide(values.dtype == dtype_of<Wide<T>>()) {
    const bool fits = values.has_shape({channels}) && (is_wide || values.dtype == dtype_of<T>());
    require(!values.given() || fits, "parameters [C] in the features' dtype or its wide one");
  }

  GK_SHARED_FN Wide<T> at(int64_t channel, Wide<T> otherwise) const {
    if (address == nullptr) return otherwise;
    return is_wide ? static_cast<Wide<T>*>(address)[channel]
                   : widen(static_cast<T*>(address)[channel]);
  }

  GK_SHARED_FN void set(int64_t channel, Wide<T> value) const {
    if (address == nullptr) return;
    if (is_wide) {
      static_cast<Wide<T>*>(address)[channel] = value;
    } else {
      static_cast<T*>(address)[channel] = narrow<T>(value);
    }
  }
};

template <class A>
struct Affine {
  A mean, scale, shift;
};

// What follows a convolution in most networks, each part optional:
// relu((x - mean) / sqrt(variance + eps) * gain + shift + residual).
struct TailArguments {
  Array mean, variance, gain, shift;
  double eps;
  Array residual;
  bool relu;

  bool any() const { return mean.given() || residual.given() || relu; }

  // With the statistics [2, C] of batch_norm.
  TailArguments with(In statistics) const {
    require(statistics.has_shape({2, kAny}), "statistics [2, C]");
    TailArguments changed = *this;
    changed.mean =
        changed.variance = {statistics.address, statistics.dtype, 1, {statistics.shape[1]}};
    const int64_t bytes = statistics.shape[1] * (statistics.dtype == DType::float64 ? 8 : 4);
    changed.variance.address = static_cast<char*>(statistics.address) + bytes;
    return changed;
  }
};

// Every kernel takes the same steps, and rounds to T wherever separate layers would. So the bits do
// not depend on what is fused, and the backward pass finds where the ReLU cut.
template <class T, class A = Wide<T>>
struct Tail {
  PerChannel<T> mean, variance, gain, shift;
  A eps;
  const T* residual;
  A cut;  // Outputs up to this become zero. None compares with a NaN.
  bool any;

  // For rows of the shape of `like`.
  Tail(const TailArguments& given, In like)
      : mean(given.mean, like.shape[1]),
        variance(given.variance, like.shape[1]),
        gain(given.gain, like.shape[1]),
        shift(given.shift, like.shape[1]),
        eps(A(given.eps)),
        residual(given.residual.data<T>()),
        cut(given.relu ? A(0) : A(NAN)),
        any(given.any()) {
    require(like.rank == 2, "features [N, C]");
    require(given.mean.given() == given.variance.given(), "a mean and a variance, or neither");
    require(!given.residual.given() || given.residual.has_shape({like.shape[0], like.shape[1]}),
            "a residual of the output's shape");
  }

  GK_SHARED_FN A inverse_deviation(int64_t channel) const {
    return variance.address == nullptr ? 1 : 1 / std::sqrt(variance.at(channel, 1) + eps);
  }

  GK_SHARED_FN Affine<A> affine(int64_t channel) const {
    return {mean.at(channel, 0), inverse_deviation(channel) * gain.at(channel, 1),
            shift.at(channel, 0)};
  }

  static GK_SHARED_FN A before_relu(A value, Affine<A> affine, bool adds, A residual) {
    const A normalised = rounded_product(value - affine.mean, affine.scale) + affine.shift;
    return adds ? widen(narrow<T>(normalised)) + residual : normalised;
  }

  // `value` where the ReLU lets its input pass, as it does a NaN, and otherwise zero.
  GK_SHARED_FN A gated(A value, A input) const { return input <= cut ? A(0) : value; }

  GK_SHARED_FN A output(A value, Affine<A> affine, bool adds, A residual) const {
    const A input = before_relu(value, affine, adds, residual);
    return gated(input, input);
  }
};

// Each run of `length` rows leaves its sums in partials [runs, each, C].
template <class A>
struct RunSums {
  A* partials;
  int64_t rows, channels, length;
  int each;

  GK_SHARED_FN int64_t runs() const { return ceil_div(rows, length); }
  int64_t size() const { return runs() * each * channels; }
  GK_SHARED_FN int64_t rows_in(int64_t run) const { return smaller(length, rows - run * length); }
  GK_SHARED_FN A* of(int64_t run, int which) const {
    return partials + (run * each + which) * channels;
  }
};

// The sum of term(run) over all runs, by one thread. A GPU has a warp do the same.
struct InOrder {
  template <class Term>
  double sum(int64_t runs, const Term& term) const {
    double total = 0;
    for (int64_t run = 0; run < runs; ++run) total += term(run);
    return total;
  }

  bool leads() const { return true; }
};

// A run's three sums are a centre near its mean, the sum of its rows' distances from that, and the
// sum of their squares. The squares of the values themselves would cancel if the mean is large.
template <class T, class A = Wide<T>>
struct Statistics {
  RunSums<A> sums;
  PerChannel<T> running_mean, running_variance;
  int64_t* batches;
  double momentum;
  A* statistics;

  Statistics(In features, int64_t run_length, bool from_batch, Out mean, Out variance, Out batches,
             double momentum, Out statistics)
      : sums{nullptr, from_batch ? features.shape[0] : 0, features.shape[1], run_length, 3},
        running_mean(mean, sums.channels),
        running_variance(variance, sums.channels),
        batches(batches.data<int64_t>()),
        momentum(momentum),
        statistics(statistics.data<A>()) {
    require(mean.given() == variance.given(), "a mean and a variance, or neither");
    require(from_batch ? sums.rows > 1 : mean.given(), "two rows or more, or running statistics");
    require(batches.given() ? batches.size() == 1 : momentum >= 0 || !mean.given() || !from_batch,
            "one count of batches");
  }

  GK_SHARED_FN void count_batch() const {
    if (batches != nullptr) ++*batches;
  }

  GK_SHARED_FN void copy_running(int64_t c) const {
    statistics[c] = running_mean.at(c, 0),
    statistics[sums.channels + c] = running_variance.at(c, 1);
  }

  // The batch has been counted.
  template <class Team>
  GK_SHARED_FN void merge(int64_t c, const Team& team) const {
    const RunSums<A> of = sums;
    const double rows = double(of.rows);
    const double mean = team.sum(of.runs(), [=](int64_t run) {
      return double(of.rows_in(run)) * of.of(run, 0)[c] + of.of(run, 1)[c];
    }) / rows;
    const double spread = team.sum(of.runs(), [=](int64_t run) {
      const double shift = of.of(run, 0)[c] - mean;
      return of.of(run, 2)[c] + shift * (2.0 * of.of(run, 1)[c] + double(of.rows_in(run)) * shift);
    });
    if (!team.leads()) return;
    const double variance = larger(spread, 0.0) / rows;
    statistics[c] = A(mean), statistics[of.channels + c] = A(variance);
    if (running_mean.address == nullptr) return;
    const double share = momentum < 0 ? 1.0 / double(*batches) : momentum;
    const double unbiased = variance * rows / (rows - 1);
    running_mean.set(c, A(running_mean.at(c, 0) * (1 - share) + mean * share));
    running_variance.set(c, A(running_variance.at(c, 1) * (1 - share) + unbiased * share));
  }
};

// With g the gradient before the ReLU, a run's two sums are those of g and of g * (x - mean).
template <class T, class A = Wide<T>>
struct NormGradients {
  Tail<T> tail;
  RunSums<A> sums;
  const T *grad_out, *features;
  bool from_batch;
  T *grad_features, *grad_residual;
  PerChannel<T> grad_gain, grad_shift;
  // [C] each: what reaches the features through their mean and their variance.
  A *levels = nullptr, *slopes = nullptr;

  NormGradients(In grad_out, In features, const TailArguments& given, int64_t run_length,
                bool from_batch, Out grad_features, Out grad_residual, Out grad_gain,
                Out grad_shift)
      : tail(given, features),
        sums{nullptr, features.shape[0], features.shape[1], run_length, 2},
        grad_out(grad_out.data<T>()),
        features(features.data<T>()),
        from_batch(from_batch),
        grad_features(grad_features.data<T>()),
        grad_residual(grad_residual.data<T>()),
        grad_gain(grad_gain, sums.channels),
        grad_shift(grad_shift, sums.channels) {
    require(grad_out.has_shape({features.shape[0], features.shape[1]}),
            "a gradient of the features' shape");
    require(given.mean.dtype == dtype_of<A>(), "wide statistics");
  }

  void allocate(const Context& context) {
    Workspace workspace;
    workspace.reserve(sums.partials, sums.size());
    workspace.reserve(levels, sums.channels);
    workspace.reserve(slopes, sums.channels);
    workspace.allocate(context);
  }

  template <class Team>
  GK_SHARED_FN void merge(int64_t c, const Team& team) const {
    const RunSums<A> of = sums;
    const double plain = team.sum(of.runs(), [=](int64_t run) { return of.of(run, 0)[c]; });
    const double centred = team.sum(of.runs(), [=](int64_t run) { return of.of(run, 1)[c]; });
    if (!team.leads()) return;
    const double inverse = tail.inverse_deviation(c), rows = double(larger<int64_t>(of.rows, 1));
    grad_shift.set(c, A(plain)), grad_gain.set(c, A(centred * inverse));
    levels[c] = from_batch ? A(plain / rows) : 0;
    slopes[c] = from_batch ? A(centred * inverse * inverse / rows) : 0;
  }

  static GK_SHARED_FN A of_a_feature(A gradient, A value, Affine<A> affine, A level, A slope) {
    // With running statistics there is no slope, and an infinite feature must not make a NaN.
    const A tilt = slope == 0 ? A(0) : (value - affine.mean) * slope;
    return (gradient - level - tilt) * affine.scale;
  }
};

}  // namespace gridkit
