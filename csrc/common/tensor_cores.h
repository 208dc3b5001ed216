// All inline PTX: copies into shared memory, and the tensor-core instructions. Each has a twin in
// tests/emulator.
#pragma once

#include "common/device.h"

namespace gridkit {

// One lane's share of a tensor-core operand.
struct Fragment {
  uint32_t at[4];
};

}  // namespace gridkit

#ifdef __CUDACC__

namespace gridkit {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Makes a value stay in a register. Otherwise nvcc works an address out from the thread's index
// again at every use, which doubles the instructions of a loop.
__device__ __forceinline__ unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ const T* kept(const T* global_address) {
  asm volatile("" : "+l"(global_address));
  return global_address;
}

// Copies 16 bytes from global to shared memory while the thread does other work. If they do not
// exist, it writes zeros and does not read `from`. They have arrived after `finish`,
// `commit_copies` and `wait_for_copies`. Before 8.0, they travel through registers.
class ChunkCopy {
 public:
#if __CUDA_ARCH__ >= 800
  __device__ __forceinline__ void start(void* to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
  }

  __device__ __forceinline__ void finish(void*) const {}
#else
  __device__ __forceinline__ void start(void*, const void* from, bool exists) {
    bytes_ = exists ? __ldg(static_cast<const uint4*>(from)) : uint4{};
  }

  __device__ __forceinline__ void finish(void* to) const { *static_cast<uint4*>(to) = bytes_; }

 private:
  uint4 bytes_{};
#endif
};

__device__ __forceinline__ void commit_copies() {
  if constexpr (compiled_architecture() >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the last InFlight.
template <int InFlight>
__device__ __forceinline__ void wait_for_copies() {
  if constexpr (compiled_architecture() >= 80) {
    asm volatile("cp.async.wait_group %0;" ::"n"(InFlight) : "memory");
  }
}

// From here on, 7.5 is needed for float16, and 8.0 for the other types. Elsewhere these do nothing.

// Four 8 by 8 matrices of 16-bit elements. Each lane gives the address of one row.
#define GK_LOAD_MATRICES(modifier)                                                              \
  Fragment f{};                                                                                 \
  if constexpr (compiled_architecture() >= 75) {                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])                   \
                 : "r"(shared_address(row))                                                     \
                 : "memory");                                                                   \
  }                                                                                             \
  return f

__device__ __forceinline__ Fragment load_matrices(const void* row) { GK_LOAD_MATRICES(""); }
__device__ __forceinline__ Fragment load_matrices_transposed(const void* row) {
  GK_LOAD_MATRICES(".trans");
}

__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
  if constexpr (compiled_architecture() >= 80) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  }
  return bits;
}

// sums [16, 8] += left [16, depth] @ right [depth, 8]. The first argument only picks the type.
#define GK_MMA(shape, type)                                                             \
  if constexpr (compiled_architecture() >= 80) {                                        \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]),  \
                   "r"(right0), "r"(right1));                                           \
  }

// The instruction of 7.5, which has half the depth.
__device__ __forceinline__ void multiply_half_depth(float (&sums)[4], uint32_t left0,
                                                    uint32_t left1, uint32_t right) {
  if constexpr (compiled_architecture() == 75) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left0), "r"(left1), "r"(right));
  }
}

__device__ __forceinline__ void multiply_accumulate(Half, float (&sums)[4], const Fragment& left,
                                                    uint32_t right0, uint32_t right1) {
  if constexpr (compiled_architecture() == 75) {
    multiply_half_depth(sums, left.at[0], left.at[1], right0);
    multiply_half_depth(sums, left.at[2], left.at[3], right1);
  }
  GK_MMA("m16n8k16", "f16")
}

__device__ __forceinline__ void multiply_accumulate(BFloat16, float (&sums)[4],
                                                    const Fragment& left, uint32_t right0,
                                                    uint32_t right1){GK_MMA("m16n8k16", "bf16")}

__device__ __forceinline__ void multiply_accumulate(float, float (&sums)[4], const Fragment& left,
                                                    uint32_t right0, uint32_t right1) {
  GK_MMA("m16n8k8", "tf32")
}

}  // namespace gridkit

#else
#include <emulated_tensor.h>
#endif
