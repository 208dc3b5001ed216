// The one header that owns launches, shared memory and inline PTX. What only nvcc can compile has
// a twin in tests/emulator, so that every .cu file also runs on a CPU.
#pragma once

#include <cuda_runtime.h>

#include "common/array.h"

#ifdef __CUDACC__

namespace gridkit {

constexpr const char* kDeviceBackend = "cuda";

template <class... Params, class... Args>
void start_kernel(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                  cudaStream_t stream, const Args&... args) {
  kernel<<<grid, block, shared_bytes, stream>>>(args...);
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(0xffffffffu, value, lanes);
}

__device__ __forceinline__ void atomic_add(float* to, float value) { atomicAdd(to, value); }

__device__ __forceinline__ void atomic_add(double* to, double value) {
#if __CUDA_ARCH__ >= 600
  atomicAdd(to, value);
#else
  auto* word = reinterpret_cast<unsigned long long*>(to);
  for (unsigned long long seen = *word, expected = ~seen; seen != expected;) {
    expected = seen;
    seen = atomicCAS(word, expected, __double_as_longlong(__longlong_as_double(seen) + value));
  }
#endif
}

// Compares as unsigned, so that a word of -1 stands for "none yet".
__device__ __forceinline__ void atomic_min_index(int64_t* to, int64_t index) {
  atomicMin(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(index));
}

}  // namespace gridkit

#else
#include <emulated_device.h>
#endif

namespace gridkit {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 256;

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report this error again.
  throw CudaError(status, "CUDA error " + std::to_string(status) + " (" +
                              cudaGetErrorString(status) + ") while " + doing);
}

// The caller restores the device: torch knows how to do that without creating a context on it.
inline void select_device(const Context& context) {
  int current = 0;
  check(cudaGetDevice(&current), "starting CUDA");
  if (current != context.device) check(cudaSetDevice(context.device), "selecting the GPU");
}

inline int device_attribute(const Context& context, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, context.device), "querying the GPU");
  return value;
}

inline void fill_bytes(const Context& context, void* address, int byte, size_t count) {
  if (address == nullptr || count == 0) return;
  select_device(context);
  check(cudaMemsetAsync(address, byte, count, static_cast<cudaStream_t>(context.stream)),
        "clearing an output");
}

struct LaunchShape {
  dim3 grid;
  int threads = kBlockSize;
  size_t shared_bytes = 0;
};

// Enough blocks to fill the GPU several times over. Kernels loop over the rest.
inline unsigned resident_blocks(const Context& context, int64_t wanted) {
  const int64_t processors = device_attribute(context, cudaDevAttrMultiProcessorCount);
  return unsigned(smaller(wanted, processors * 32));
}

template <class... Params, class... Args>
void launch(const Context& context, void (*kernel)(Params...), LaunchShape shape,
            const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  select_device(context);
  start_kernel(kernel, shape.grid, dim3(shape.threads), shape.shared_bytes,
               static_cast<cudaStream_t>(context.stream), args...);
  check(cudaGetLastError(), "launching the kernel");
}

// For kernels that loop from first_item() in steps of item_step().
template <class... Params, class... Args>
void launch_over(const Context& context, int64_t items, void (*kernel)(Params...),
                 const Args&... args) {
  launch(context, kernel, {resident_blocks(context, ceil_div(items, kBlockSize))}, args...);
}

__device__ __forceinline__ int64_t first_item() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t item_step() { return int64_t(gridDim.x) * blockDim.x; }

}  // namespace gridkit
