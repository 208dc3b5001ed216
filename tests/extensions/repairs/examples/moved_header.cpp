#include <ATen/cuda/CUDAGuard.h>

void on_device(c10::DeviceIndex index) { at::cuda::CUDAGuard guard(index); }
