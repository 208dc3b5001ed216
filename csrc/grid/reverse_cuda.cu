#include "common/device.h"
#include "grid/kernels.h"
#include "grid/reverse.h"

namespace gridkit {
namespace {

template <class T>
__global__ void reverse_kernel(Reverse<T> op, T* points) {
  for (int64_t cell = first_item(); cell < op.index(op.batch, 0, 0, 0); cell += item_step()) {
    const int64_t row = cell / op.scale, slice = row / op.scale;
    const int z = int(cell - row * op.scale), y = int(row - slice * op.scale);
    const int x = int(slice % op.scale);
    if (x > 0 && y > 0 && z > 0) {
      op.store_point(points, cell, x, y, z);
    } else {
      points[3 * cell] = points[3 * cell + 1] = points[3 * cell + 2] = T{};
    }
  }
}

// A block takes a tile of vertices and computes each cell around them once, not eight times.
constexpr int kTileX = 4, kTileY = 4, kTileZ = 16;
constexpr int kCellsY = kTileY + 1, kCellsZ = kTileZ + 1, kCells = (kTileX + 1) * kCellsY * kCellsZ;
static_assert(kTileX * kTileY * kTileZ == kBlockSize);

template <class T>
__global__ void reverse_gradient_kernel(Reverse<T> op, const T* grad_points, Volume tiles,
                                        T* grad_grid) {
  using A = Wide<T>;
  Pull<A>* pulls = shared_memory<Pull<A>>();
  for (int64_t tile = blockIdx.x; tile < op.batch * tiles.size(); tile += gridDim.x) {
    const int64_t row = tile / tiles.n2, slice = row / tiles.n1, item = slice / tiles.n0;
    const int z0 = int(tile - row * tiles.n2) * kTileZ, y0 = int(row - slice * tiles.n1) * kTileY;
    const int x0 = int(slice - item * tiles.n0) * kTileX;
    for (int cell = threadIdx.x; cell < kCells; cell += kBlockSize) {
      const int x = x0 + cell / (kCellsY * kCellsZ), y = y0 + cell / kCellsZ % kCellsY;
      const int z = z0 + cell % kCellsZ;
      const Volume cells{op.scale - 1, op.scale - 1, op.scale - 1};
      const bool exists = cells.contains(x - 1, y - 1, z - 1);
      pulls[cell] = exists ? op.pull(grad_points, op.index(item, x, y, z)) : Pull<A>{};
    }
    __syncthreads();
    const int x = threadIdx.x / (kTileY * kTileZ), y = threadIdx.x / kTileZ % kTileY;
    const int z = threadIdx.x % kTileZ;
    if (x0 + x < op.scale && y0 + y < op.scale && z0 + z < op.scale) {
      const auto pull = [&](int i, int j, int k) {
        return pulls[((x + i) * kCellsY + y + j) * kCellsZ + z + k];
      };
      grad_grid[op.index(item, x0 + x, y0 + y, z0 + z)] = narrow<T>(vertex_gradient<A>(pull));
    }
    __syncthreads();
  }
}

}  // namespace

void reverse_forward(const Context& context, In grid, Out points) {
  with_float_type(grid, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, grid.size(), reverse_kernel<T>, Reverse<T>(grid), points.data<T>());
  });
}

void reverse_backward(const Context& context, In grid, In grad_points, Out grad_grid) {
  with_float_type(grid, [&](auto zero) {
    using T = decltype(zero);
    const Reverse<T> op(grid);
    const Volume tiles{int(ceil_div(op.scale, kTileX)), int(ceil_div(op.scale, kTileY)),
                       int(ceil_div(op.scale, kTileZ))};
    const LaunchShape shape{resident_blocks(context, op.batch * tiles.size()), kBlockSize,
                            kCells * sizeof(Pull<Wide<T>>)};
    launch(context, reverse_gradient_kernel<T>, shape, op, grad_points.data<T>(), tiles,
           grad_grid.data<T>());
  });
}

}  // namespace gridkit
