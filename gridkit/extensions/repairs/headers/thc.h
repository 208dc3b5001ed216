// THC's checks, streams and memory, on top of ATen.
#pragma once

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/version.h>

#include <cfloat>
#include <climits>

#include "th_errors.h"
#include "thc_blas.h"
#include "thc_handle.h"
#include "thc_math.h"

#ifdef __CUDACC__
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/DeviceUtils.cuh>
#endif

namespace gridkit_compat {

// From torch's caching allocator, for the current stream.
inline void* cuda_malloc(size_t bytes) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 6
  at::globalContext().lazyInitCUDA();
#else
  at::globalContext().lazyInitDevice(at::kCUDA);
#endif
  return c10::cuda::CUDACachingAllocator::raw_alloc(bytes);
}

}  // namespace gridkit_compat

#ifndef THCudaCheck
#define THCudaCheck(error) C10_CUDA_CHECK(error)
#endif
#ifndef THCudaCheckWarn
#define THCudaCheckWarn(error) C10_CUDA_CHECK_WARN(error)
#endif

// Macros, so that `state` is never read: it is often declared and defined nowhere.
#define THCudaMalloc(state, bytes) ::gridkit_compat::cuda_malloc(bytes)
#define THCudaFree(state, pointer) ::c10::cuda::CUDACachingAllocator::raw_delete(pointer)
#define THCState_getCurrentStream(state) ::at::cuda::getCurrentCUDAStream().stream()
#define THCState_getCurrentStreamOnDevice(state, device) \
  ::at::cuda::getCurrentCUDAStream(device).stream()
#define THCState_getCurrentBlasHandle(state) ::at::cuda::getCurrentCUDABlasHandle()
#define THCState_getCurrentSparseHandle(state) ::at::cuda::getCurrentCUDASparseHandle()
#define THCState_getCurrentDeviceProperties(state) ::at::cuda::getCurrentDeviceProperties()
