#include <ATen/Context.h>
#include <cuda_runtime.h>

cudaStream_t current_stream() { return at::globalContext().getCurrentCUDAStream(); }
int warp_width() { return at::globalContext().getCurrentDeviceProperties()->warpSize; }
