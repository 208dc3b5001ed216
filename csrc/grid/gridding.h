// Gridding: each point in [-1, 1]^3 spreads a weight of 1 over the 8 vertices around it.
#pragma once

#include "grid/trilinear.h"

namespace gridkit {

template <class T>
struct Gridding : Cloud {
  using A = Wide<T>;

  const T* points;
  T* grad_points;

  Gridding(In points, int64_t scale, Out grad_points = {})
      : Cloud{points.shape[0], points.shape[1], 1, {int(scale), int(scale), int(scale)}},
        points(points.data<T>()),
        grad_points(grad_points.data<T>()) {}

  GK_SHARED_FN static constexpr int width() { return 2; }

  GK_SHARED_FN Site<A> locate(int64_t point) const {
    const A x = widen(points[3 * point]), y = widen(points[3 * point + 1]);
    const A z = widen(points[3 * point + 2]);
    const bool padding = (x == 0) & (y == 0) & (z == 0);
    Site<A> site;
    const bool inside =
        place(x, site.v0, site.f0) & place(y, site.v1, site.f1) & place(z, site.v2, site.f2);
    site.active = inside & !padding;
    site.rejected = !inside;
    return site;
  }

  GK_SHARED_FN A value(int64_t, int64_t) const { return 1; }

  GK_SHARED_FN A share(const Site<A>& site, int64_t, int64_t, int i, int j, int k) const {
    return corner_share<A>(1, site.f0, site.f1, site.f2, i, j, k);
  }

  GK_SHARED_FN void store_value_gradient(int64_t, int64_t, A) const {}

  GK_SHARED_FN void store_point_gradient(int64_t point, A g0, A g1, A g2) const {
    grad_points[3 * point] = narrow<T>(g0 * half_scale());
    grad_points[3 * point + 1] = narrow<T>(g1 * half_scale());
    grad_points[3 * point + 2] = narrow<T>(g2 * half_scale());
  }

 private:
  GK_SHARED_FN A half_scale() const { return A(volume.n0) * A(0.5); }

  // Measured from the middle vertex, as GRNet does. An odd scale adds the half cell that is left.
  GK_SHARED_FN bool place(A p, int& vertex, A& fraction) const {
    const bool inside = within<A>(p, -1, 1);
    const A scaled = rounded_product(p, half_scale()) + A(volume.n0 & 1) * A(0.5);
    const A position = inside ? scaled : 0;
    const int cell = floor_to_int(position);
    vertex = cell + volume.n0 / 2;
    fraction = position - A(cell);
    return inside;
  }
};

}  // namespace gridkit
