// The entry points of gridding and splat, for a back end that has defined scatter and gather.
#pragma once

#include "grid/gridding.h"
#include "grid/kernels.h"
#include "grid/splat.h"

namespace gridkit {

void gridding_keys(const Context& context, In points, int scale, Out keys) {
  with_float_type(points, [&](auto zero) {
    write_keys(context, Gridding<decltype(zero)>(points, scale), keys);
  });
}

void gridding_forward(const Context& context, In points, In keys, In order, Out crowds, Out grid,
                      Out rejected) {
  with_float_type(points, [&](auto zero) {
    scatter(context, Gridding<decltype(zero)>(points, grid.shape[1]), keys, order, crowds, grid,
            rejected);
  });
}

void gridding_backward(const Context& context, In points, In grad_grid, Out grad_points) {
  with_float_type(points, [&](auto zero) {
    using T = decltype(zero);
    gather(context, Gridding<T>(points, grad_grid.shape[1], grad_points), grad_grid.data<T>());
  });
}

void splat_keys(const Context& context, In points, int depth, int height, int width,
                bool align_corners, Out keys) {
  with_float_type(points, [&](auto zero) {
    const Splat<Wide<decltype(zero)>> op(points, {}, {depth, height, width}, align_corners);
    write_keys(context, op, keys);
  });
}

void splat_forward(const Context& context, In points, In values, bool align_corners, In keys,
                   In order, Out crowds, Out grid) {
  with_float_type(values, [&](auto zero) {
    const Splat<decltype(zero)> op(points, values, Volume::of(grid), align_corners);
    scatter(context, op, keys, order, crowds, grid);
  });
}

void splat_backward(const Context& context, In points, In values, bool align_corners, In grad_grid,
                    Out grad_points, Out grad_values) {
  with_float_type(values, [&](auto zero) {
    using T = decltype(zero);
    const Splat<T> op(points, values, Volume::of(grad_grid), align_corners, grad_points,
                      grad_values);
    gather(context, op, grad_grid.data<T>());
  });
}

}  // namespace gridkit
