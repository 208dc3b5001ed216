#include <ATen/cuda/CUDAContext.h>

int blocks_for(int count) { return at::cuda::ATenCeilDiv(count, 512); }
