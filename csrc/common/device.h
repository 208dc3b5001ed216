// The one header that owns launches, shared memory and inline PTX. What only nvcc can compile has
// a twin in tests/emulator, so that every .cu file also runs on a CPU.
#pragma once

#include <cuda_runtime.h>

#include "common/array.h"

namespace gridkit {

// One lane's share of a tensor-core operand.
struct Fragment {
  uint32_t at[4];
};

}  // namespace gridkit

#ifdef __CUDACC__

namespace gridkit {

#ifdef __CUDA_ARCH__
constexpr int kCompiledArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledArchitecture = 0;
#endif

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

__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }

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

__device__ __forceinline__ float atomic_exchange(float* at, float value) {
  return atomicExch(at, value);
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

// From here on, architecture 8.0 or later is needed.

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// 16 bytes from global to shared memory, or zeros.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(exists ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the last InFlight.
template <int InFlight>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(InFlight) : "memory");
}

// Four 8 by 8 matrices of 16-bit elements. Each lane gives the address of one row.
#define GK_LOAD_MATRICES(modifier)                                                            \
  Fragment f;                                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])                   \
               : "r"(shared_address(row))                                                     \
               : "memory");                                                                   \
  return f

__device__ __forceinline__ Fragment load_matrices(const void* row) { GK_LOAD_MATRICES(""); }
__device__ __forceinline__ Fragment load_matrices_transposed(const void* row) {
  GK_LOAD_MATRICES(".trans");
}

__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// sums [16, 8] += left [16, depth] @ right [depth, 8]. The first argument only picks the type.
#define GK_MMA(shape, type)                                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                            \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
               : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right0), \
                 "r"(right1))

__device__ __forceinline__ void multiply_accumulate(Half, float (&sums)[4], const Fragment& left,
                                                    uint32_t right0, uint32_t right1) {
  GK_MMA("m16n8k16", "f16");
}

__device__ __forceinline__ void multiply_accumulate(BFloat16, float (&sums)[4],
                                                    const Fragment& left, uint32_t right0,
                                                    uint32_t right1) {
  GK_MMA("m16n8k16", "bf16");
}

__device__ __forceinline__ void multiply_accumulate(float, float (&sums)[4], const Fragment& left,
                                                    uint32_t right0, uint32_t right1) {
  GK_MMA("m16n8k8", "tf32");
}

}  // namespace gridkit

#else
#include <emulated_device.h>
#include <emulated_tensor.h>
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

// What the code that this GPU will run was compiled for, such as 80. Through PTX or an older cubin
// that can be less than the GPU's own architecture.
template <class... Params>
int architecture_of(const Context& context, void (*kernel)(Params...)) {
  select_device(context);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading the kernel");
  return attributes.ptxVersion;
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

template <class Step>
__global__ void each_kernel(Step step, int64_t count) {
  for (int64_t item = first_item(); item < count; item += item_step()) step(item);
}

template <class Step>
void for_each(const Context& context, int64_t count, const Step& step) {
  launch_over(context, count, each_kernel<Step>, step, count);
}

}  // namespace gridkit
