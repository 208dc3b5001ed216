// Launches, shared memory, and warp and atomic operations. What only nvcc can compile has a twin in
// tests/emulator, so that every .cu file also runs on a CPU.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <set>

#include "common/array.h"

#ifdef __CUDACC__

namespace gridkit {

// What the running code was compiled for, such as 80. Through PTX or an older cubin, that can be
// less than the GPU's own architecture.
__device__ constexpr int compiled_architecture() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ / 10;
#else
  return 0;
#endif
}

constexpr const char* kDeviceBackend = "cuda";

// Under which the facts about a GPU are remembered.
inline int device_key(int device) { return device; }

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

// For a value that all lanes have. It tells the compiler that no branch on it divides a warp.
__device__ __forceinline__ uint32_t known_uniform(uint32_t value) {
  return __shfl_sync(0xffffffffu, value, 0);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(0xffffffffu, value, lanes);
}

__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }

// Orders this thread's accesses, and those that it has seen, for all other blocks.
__device__ __forceinline__ void device_fence() { __threadfence(); }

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

__device__ __forceinline__ void atomic_add(int32_t* to, int32_t value) { atomicAdd(to, value); }

// Returns what was there. Unlike with atomic_add, the thread must wait for that.
__device__ __forceinline__ int32_t atomic_fetch_add(int32_t* to, int32_t value) {
  return atomicAdd(to, value);
}

// Compares as unsigned, so that a word of -1 stands for "none yet".
__device__ __forceinline__ void atomic_min_index(int64_t* to, int64_t index) {
  atomicMin(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(index));
}

__device__ __forceinline__ int64_t atomic_compare_swap(int64_t* at, int64_t expected,
                                                       int64_t value) {
  using Word = unsigned long long;
  return int64_t(atomicCAS(reinterpret_cast<Word*>(at), Word(expected), Word(value)));
}

}  // namespace gridkit

#else
#include <emulated_device.h>
#endif

namespace gridkit {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 256;

// Not inlined, as a copy of the message's code at each launch would slow the build.
__attribute__((noinline)) inline void check(cudaError_t status, const char* doing) {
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

struct DeviceFacts {
  int processors;
  int shared_bytes_of_an_sm, shared_bytes_of_a_block;
  int architecture;
  std::set<const void*> granted;  // The kernels that have asked for all of the latter.
};

// Each thread asks the driver once, and so needs no lock.
__attribute__((noinline)) inline DeviceFacts& device_facts(const Context& context) {
  thread_local std::map<int, DeviceFacts> known;
  const int key = device_key(context.device);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  return known[key] = {device_attribute(context, cudaDevAttrMultiProcessorCount),
                       device_attribute(context, cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                       device_attribute(context, cudaDevAttrMaxSharedMemoryPerBlockOptin),
                       10 * device_attribute(context, cudaDevAttrComputeCapabilityMajor) +
                           device_attribute(context, cudaDevAttrComputeCapabilityMinor),
                       {}};
}

// A kernel gets more than 48 KiB only if it asks. It asks for all, or another thread could lower
// the limit.
__attribute__((noinline)) inline void grant_shared_memory(const Context& context,
                                                          const void* kernel) {
  DeviceFacts& facts = device_facts(context);
  if (facts.granted.count(kernel)) return;
  cudaFuncAttributes own;
  check(cudaFuncGetAttributes(&own, kernel), "loading the kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             facts.shared_bytes_of_a_block - int(own.sharedSizeBytes)),
        "loading the kernel");
  facts.granted.insert(kernel);
}

inline void fill_bytes(const Context& context, void* address, int byte, size_t count) {
  if (address == nullptr || count == 0) return;
  select_device(context);
  check(cudaMemsetAsync(address, byte, count, static_cast<cudaStream_t>(context.stream)),
        "clearing an output");
}

inline int shared_bytes_of_an_sm(const Context& context) {
  return device_facts(context).shared_bytes_of_an_sm;
}

struct LaunchShape {
  dim3 grid;
  int threads = kBlockSize;
  size_t shared_bytes = 0;
};

// Enough blocks to fill the GPU several times over. Kernels loop over the rest.
inline unsigned resident_blocks(const Context& context, int64_t wanted) {
  return unsigned(smaller<int64_t>(wanted, device_facts(context).processors * 32));
}

template <class... Params, class... Args>
void launch(const Context& context, void (*kernel)(Params...), LaunchShape shape,
            const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  select_device(context);
  if (shape.shared_bytes > 48 << 10) {
    grant_shared_memory(context, reinterpret_cast<const void*>(kernel));
  }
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

__device__ __forceinline__ unsigned lane_index() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ int64_t item_step() { return int64_t(gridDim.x) * blockDim.x; }

template <class Step>
__global__ void each_kernel(Step step, int64_t count) {
  for (int64_t item = first_item(); item < count; item += item_step()) step(item);
}

template <class Step>
void for_each(const Context& context, int64_t count, const Step& step) {
  launch_over(context, count, each_kernel<Step>, step, count);
}

}  // namespace gridkit
