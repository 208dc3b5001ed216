#include "grid/gridding.h"
#include "grid/kernels.h"
#include "grid/trilinear_cuda.h"

namespace gridkit {

void gridding_keys(const Context& context, In points, int scale, Out keys) {
  with_float_type(points, [&](auto zero) {
    write_keys(context, Gridding<decltype(zero)>(points, scale), keys);
  });
}

void gridding_forward(const Context& context, In points, In keys, In order, Out grid,
                      Out rejected) {
  with_float_type(points, [&](auto zero) {
    scatter(context, Gridding<decltype(zero)>(points, grid.shape[1]), keys, order, grid, rejected);
  });
}

void gridding_backward(const Context& context, In points, In grad_grid, Out grad_points) {
  with_float_type(points, [&](auto zero) {
    using T = decltype(zero);
    gather(context, Gridding<T>(points, grad_grid.shape[1], grad_points), grad_grid.data<T>());
  });
}

}  // namespace gridkit
