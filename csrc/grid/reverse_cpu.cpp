#include <algorithm>
#include <vector>

#include "common/pages.h"
#include "common/parallel.h"
#include "grid/kernels.h"
#include "grid/reverse.h"

namespace gridkit {
namespace {

template <class T>
void reverse_slice(const Reverse<T> op, int64_t item, int x, T* points) {
  for (int y = 0; y < op.scale; ++y) {
    const int64_t row = op.index(item, x, y, 0);
    const int missing = x == 0 || y == 0 ? op.scale : 1;
    std::fill_n(points + 3 * row, 3 * missing, T{});
    GK_INDEPENDENT
    for (int z = missing; z < op.scale; ++z) op.store_point(points, row + z, x, y, z);
  }
}

// The pulls of the cells with one x, with a border of zeros for the cells that do not exist.
template <class T>
class PullSlice {
 public:
  using A = Wide<T>;

  explicit PullSlice(int scale) : side_(scale + 1), field_(side_ * side_), values_(4 * field_) {}

  void compute(const Reverse<T> op, const T* grad_points, int64_t item, int x) {
    if (x == 0 || x == op.scale) return std::fill(values_.begin(), values_.end(), A(0));
    const int64_t field = field_;
    for (int y = 1; y < op.scale; ++y) {
      A* out = values_.data() + y * side_;
      const int64_t row = op.index(item, x, y, 0);
      GK_INDEPENDENT
      for (int z = 1; z < op.scale; ++z) {
        const Pull<A> pull = op.pull(grad_points, row + z);
        out[z] = pull.p0, out[field + z] = pull.p1;
        out[2 * field + z] = pull.p2, out[3 * field + z] = pull.bias;
      }
    }
  }

  Pull<A> at(int y, int64_t z) const {
    const A* in = values_.data() + y * side_ + z;
    return {in[0], in[field_], in[2 * field_], in[3 * field_]};
  }

 private:
  int64_t side_, field_;
  std::vector<A> values_;
};

template <class T>
void reverse_gradient(const Reverse<T> op, const T* grad_points, int64_t begin, int64_t end,
                      T* grad_grid) {
  PullSlice<T> here(op.scale), next(op.scale);
  for (int64_t slice = begin; slice < end; ++slice) {
    const int64_t item = slice / op.scale;
    const int x = int(slice % op.scale);
    // The slice after a grid's last is all zeros, as is the next grid's first.
    if (slice == begin) next.compute(op, grad_points, item, x);
    std::swap(here, next);
    next.compute(op, grad_points, item, x + 1);
    for (int y = 0; y < op.scale; ++y) {
      T* out = grad_grid + op.index(item, x, y, 0);
      GK_INDEPENDENT
      for (int64_t z = 0; z < op.scale; ++z) {
        const auto pull = [&](int i, int j, int k) { return (i ? next : here).at(y + j, z + k); };
        out[z] = narrow<T>(vertex_gradient<Wide<T>>(pull));
      }
    }
  }
}

template <class T, class Body>
void over_slices(const Context& context, const Reverse<T>& op, const Body& body) {
  parallel_ranges(context, op.batch * op.scale, int64_t(op.scale) * op.scale, body);
}

}  // namespace

void reverse_forward(const Context& context, In grid, Out points) {
  with_float_type(grid, [&](auto zero) {
    using T = decltype(zero);
    const Reverse<T> op(grid);
    T* out = fresh<T>(points);
    over_slices(context, op, [&](int64_t begin, int64_t end) {
      for (int64_t slice = begin; slice < end; ++slice) {
        reverse_slice(op, slice / op.scale, int(slice % op.scale), out);
      }
    });
  });
}

void reverse_backward(const Context& context, In grid, In grad_points, Out grad_grid) {
  with_float_type(grid, [&](auto zero) {
    using T = decltype(zero);
    const Reverse<T> op(grid);
    T* out = fresh<T>(grad_grid);
    over_slices(context, op, [&](int64_t begin, int64_t end) {
      reverse_gradient(op, grad_points.data<T>(), begin, end, out);
    });
  });
}

}  // namespace gridkit
