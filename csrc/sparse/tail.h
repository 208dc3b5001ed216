// A normalisation with given statistics, a residual and a ReLU, which take one pass together.
#pragma once

#include "common/array.h"

namespace gridkit {

template <class T>
struct PerChannel : FloatArray<T> {
  PerChannel(In values, int64_t channels) : FloatArray<T>(values) {
    require(!values.given() || values.has_shape({channels}), "parameters [C]");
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

  // With the statistics [2, clouds * C] of batch_norm. Its arrays claim to end with the first
  // cloud.
  template <class A>
  TailArguments with(In statistics, int64_t clouds, int64_t channels) const {
    require(statistics.has_shape({2, clouds * channels}), "statistics [2, clouds * C]");
    TailArguments changed = *this;
    changed.mean = changed.variance = {statistics.data<A>(), statistics.dtype, 1, {channels}};
    changed.variance.address = statistics.data<A>() + clouds * channels;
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

  GK_SHARED_FN A inverse_deviation(int64_t at) const {
    return variance.address == nullptr ? 1 : 1 / std::sqrt(variance.at(at, 1) + eps);
  }

  // A cloud's statistics start at `first`.
  GK_SHARED_FN Affine<A> affine(int64_t channel, int64_t first = 0) const {
    return {mean.at(first + channel, 0), inverse_deviation(first + channel) * gain.at(channel, 1),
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

}  // namespace gridkit
