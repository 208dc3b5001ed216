#include <cuda_runtime.h>

__global__ void start_search(float* nearest) { nearest[threadIdx.x] = FLT_MAX; }

std::uint32_t total(std::uint32_t* values) { return std::accumulate(values, values + 4, 0u); }

auto indices() { return thrust::make_counting_iterator(0); }
