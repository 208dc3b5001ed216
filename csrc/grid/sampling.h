// Cubic feature sampling: each point reads the features of the (2n)^3 vertices around it.
#pragma once

#include "grid/lattice.h"

namespace gridkit {

struct Neighborhoods : Cloud {
  const float* points32;
  const double* points64;
  int reach;

  Neighborhoods(In points, int64_t channels, Volume volume, int neighborhood)
      : Cloud{points.shape[0], points.shape[1], channels, volume},
        points32(points.dtype == DType::float64 ? nullptr : points.data<float>()),
        points64(points.dtype == DType::float64 ? points.data<double>() : nullptr),
        reach(neighborhood) {}

  GK_SHARED_FN int width() const { return 2 * reach; }

  GK_SHARED_FN Site<float> locate(int64_t point) const {
    Site<float> site{};
    site.active = points64 ? place(points64 + 3 * point, site) : place(points32 + 3 * point, site);
    return site;
  }

  // Where vertex (i, j, k) of a point's box starts in the samples.
  GK_SHARED_FN int64_t row(int64_t point, int i, int j, int k) const {
    return (((point * width() + i) * width() + j) * width() + k) * channels;
  }

 private:
  template <class P>
  GK_SHARED_FN bool place(const P* p, Site<float>& site) const {
    return place(p[0], site.v0) & place(p[1], site.v1) & place(p[2], site.v2);
  }

  template <class P>
  GK_SHARED_FN bool place(P p, int& vertex) const {
    const P half_scale = P(volume.n0) * P(0.5);
    const P position = rounded_product(p, half_scale) + half_scale;
    const bool touches = (position >= P(-reach)) & (position < P(volume.n0 + reach - 1));
    vertex = floor_to_int<P>(touches ? position : 0) - reach + 1;
    return touches;
  }
};

template <class T>
struct SamplingGradient : Neighborhoods {
  using A = Wide<T>;

  const T* grad_samples;

  SamplingGradient(In points, In grad_samples, int neighborhood, In grad_features)
      : Neighborhoods(points, grad_features.shape[1], Volume::of(grad_features), neighborhood),
        grad_samples(grad_samples.data<T>()) {}

  GK_SHARED_FN A share(const Site<float>&, int64_t point, int64_t channel, int i, int j,
                       int k) const {
    return widen(grad_samples[row(point, i, j, k) + channel]);
  }
};

}  // namespace gridkit
