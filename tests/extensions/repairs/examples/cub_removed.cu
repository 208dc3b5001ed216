#include <cub/warp/warp_reduce.cuh>

__global__ void largest(int* values) {
  __shared__ cub::WarpReduce<int>::TempStorage storage;
  cub::CountingInputIterator<int> index(0);
  const int own = CUB_MAX(values[index[cub::LaneId()]], cub::DivideAndRoundUp(5, 2));
  values[0] = cub::WarpReduce<int>(storage).Reduce(own, cub::Max());
}
