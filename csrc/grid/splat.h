// Splat: the adjoint of trilinear grid_sample with zero padding. x runs along the fastest axis.
#pragma once

#include "grid/trilinear.h"

namespace gridkit {

template <class T>
struct Splat : Cloud {
  using A = Wide<T>;

  const A* points;
  const T* values;
  A* grad_points;
  T* grad_values;
  int aligned;

  Splat(In points, In values, Volume volume, bool align_corners, Out grad_points = {},
        Out grad_values = {})
      : Cloud{points.shape[0], points.shape[1], values.shape[2], volume},
        points(points.data<A>()),
        values(values.data<T>()),
        grad_points(grad_points.data<A>()),
        grad_values(grad_values.data<T>()),
        aligned(align_corners) {}

  GK_SHARED_FN static constexpr int width() { return 2; }

  GK_SHARED_FN Site<A> locate(int64_t point) const {
    Site<A> site;
    site.active = place(points[3 * point + 2], volume.n0, site.v0, site.f0) &
                  place(points[3 * point + 1], volume.n1, site.v1, site.f1) &
                  place(points[3 * point], volume.n2, site.v2, site.f2);
    site.rejected = false;
    return site;
  }

  GK_SHARED_FN A value(int64_t point, int64_t channel) const {
    return widen(values[point * channels + channel]);
  }

  GK_SHARED_FN A share(const Site<A>& site, int64_t point, int64_t channel, int i, int j,
                       int k) const {
    return corner_share(value(point, channel), site.f0, site.f1, site.f2, i, j, k);
  }

  GK_SHARED_FN void store_value_gradient(int64_t point, int64_t channel, A gradient) const {
    grad_values[point * channels + channel] = narrow<T>(gradient);
  }

  GK_SHARED_FN void store_point_gradient(int64_t point, A g0, A g1, A g2) const {
    grad_points[3 * point] = g2 * cells_per_unit(volume.n2);
    grad_points[3 * point + 1] = g1 * cells_per_unit(volume.n1);
    grad_points[3 * point + 2] = g0 * cells_per_unit(volume.n0);
  }

 private:
  GK_SHARED_FN A cells_per_unit(int side) const { return A(side - aligned) * A(0.5); }

  GK_SHARED_FN bool place(A p, int side, int& vertex, A& fraction) const {
    const A position = rounded_product(p + 1, cells_per_unit(side)) - A(1 - aligned) * A(0.5);
    const bool touches = (position >= -1) & (position < A(side));
    const A safe = touches ? position : 0;
    vertex = floor_to_int(safe);
    fraction = safe - A(vertex);
    return touches;
  }
};

}  // namespace gridkit
