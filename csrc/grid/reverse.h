// Gridding reverse: each cell becomes the weighted mean of its 8 vertices. A cell is named by its
// last vertex, so those with a coordinate of 0 do not exist.
#pragma once

#include "grid/lattice.h"

namespace gridkit {

template <class A>
struct Centroid {
  A m0, m1, m2;  // Measured from the cell's first vertex.
  A weight;
  bool empty;
};

// How a cell's gradient reaches its vertices: vertex (i, j, k) gets (i, j, k) . p + bias.
template <class A>
struct Pull {
  A p0, p1, p2, bias;

  GK_SHARED_FN A at(int i, int j, int k) const {
    return (i ? p0 : 0) + (j ? p1 : 0) + (k ? p2 : 0) + bias;
  }
};

template <class T>
struct Reverse {
  using A = Wide<T>;

  const T* grid;
  int64_t batch;
  int scale;

  explicit Reverse(In grid) : grid(grid.data<T>()), batch(grid.shape[0]), scale(grid.shape[1]) {}

  GK_SHARED_FN int64_t index(int64_t item, int x, int y, int z) const {
    return ((item * scale + x) * scale + y) * scale + z;
  }

  // The order of these sums is fixed, because it decides which cells count as empty.
  GK_SHARED_FN Centroid<A> centroid(int64_t cell) const {
    const T *r11 = grid + cell, *r10 = r11 - scale;
    const T *r01 = r11 - int64_t(scale) * scale, *r00 = r01 - scale;
    const A z00 = widen(r00[0]), z01 = widen(r01[0]), z10 = widen(r10[0]), z11 = widen(r11[0]);
    const A e00 = widen(r00[-1]) + z00, e01 = widen(r01[-1]) + z01;
    const A e10 = widen(r10[-1]) + z10, e11 = widen(r11[-1]) + z11;
    const A sum = (e00 + e01) + (e10 + e11);
    const bool empty = sum < A(1e-6);
    const A weight = empty ? 1 : sum;
    return {(e10 + e11) / weight, (e01 + e11) / weight, ((z00 + z01) + (z10 + z11)) / weight,
            weight, empty};
  }

  GK_SHARED_FN void store_point(T* points, int64_t cell, int x, int y, int z) const {
    const Centroid<A> c = centroid(cell);
    const A middle = A(scale) * A(0.5) + 1, unit = A(2) / A(scale);
    points[3 * cell] = narrow<T>(c.empty ? 0 : (A(x) - middle + c.m0) * unit);
    points[3 * cell + 1] = narrow<T>(c.empty ? 0 : (A(y) - middle + c.m1) * unit);
    points[3 * cell + 2] = narrow<T>(c.empty ? 0 : (A(z) - middle + c.m2) * unit);
  }

  GK_SHARED_FN Pull<A> pull(const T* grad_points, int64_t cell) const {
    const Centroid<A> c = centroid(cell);
    const A factor = A(2) / A(scale) / c.weight;
    const A p0 = widen(grad_points[3 * cell]) * factor;
    const A p1 = widen(grad_points[3 * cell + 1]) * factor;
    const A p2 = widen(grad_points[3 * cell + 2]) * factor;
    const A bias = -(p0 * c.m0 + p1 * c.m1 + p2 * c.m2);
    return {c.empty ? 0 : p0, c.empty ? 0 : p1, c.empty ? 0 : p2, c.empty ? 0 : bias};
  }
};

// pull(i, j, k) is that of the cell named by the vertex plus (i, j, k).
template <class A, class Pulls>
GK_SHARED_FN A vertex_gradient(const Pulls& pull) {
  const auto pair = [&](int i, int j) {
    return pull(i, j, 0).at(1 - i, 1 - j, 1) + pull(i, j, 1).at(1 - i, 1 - j, 0);
  };
  return (pair(0, 0) + pair(0, 1)) + (pair(1, 0) + pair(1, 1));
}

}  // namespace gridkit
