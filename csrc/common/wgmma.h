// The asynchronous products of 9.0, in which four warps multiply matrices that lie in shared
// memory. Only a file that is compiled for sm_90a includes this. Each function has a twin in
// tests/emulator.
#pragma once

#include "common/tensor_cores.h"

namespace gridkit {

constexpr int kWarpgroupSize = 4 * kWarpSize;

// An operand lies in panels of 64 rows of 128 bytes, with chunk c of row r at c ^ (r % 8). In a
// plain operand, a row holds 64 terms. In a transposed one, a row is one term of 64 channels, and
// the next 64 channels are in the next panel.
constexpr unsigned kPanelRows = 64, kPanelRowBytes = 128, kPanelBytes = kPanelRows * kPanelRowBytes;

// The terms that one product adds, and the bytes from them to the next.
constexpr int kProductDepth = 16;
GK_SHARED_FN constexpr unsigned bytes_to_next_terms(bool transposed) {
  return kProductDepth * (transposed ? kPanelRowBytes : 2);
}

}  // namespace gridkit

#ifdef __CUDACC__

namespace gridkit {

// The permutation is one of the address's bits, so a panel starts at a multiple of 1,024.
template <class T>
__device__ __forceinline__ T* panel_memory() {
  extern __shared__ __align__(1024) unsigned char block_panels[];
  return reinterpret_cast<T*>(block_panels);
}

// A thread calls this between the arrival of its copies and the barrier, or the products could
// still read what was there before.
__device__ __forceinline__ void show_copies_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving a use of the sums across a wait.
template <int Count>
__device__ __forceinline__ void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define GK_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define GK_SIXTEEN(i) GK_FOUR(i), GK_FOUR(i + 4), GK_FOUR(i + 8), GK_FOUR(i + 12)
#define GK_SIXTY_FOUR(i) GK_SIXTEEN(i), GK_SIXTEEN(i + 16), GK_SIXTEEN(i + 32), GK_SIXTEEN(i + 48)
#define GK_TEN(t)                                                                                  \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t \
  "9, "
#define GK_THIRTY(a, b, c) GK_TEN(a) GK_TEN(b) GK_TEN(c)
#define GK_FIRST_THIRTY "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, " GK_TEN(1) GK_TEN(2)
#define GK_FIRST_SIXTY GK_FIRST_THIRTY GK_THIRTY(3, 4, 5)

#define GK_PRODUCT_OF(type, width, operands, ...)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" operands \
               : __VA_ARGS__                                                                     \
               : "l"(left), "l"(right), "n"(int(LeftTransposed)), "n"(int(RightTransposed)))

#define GK_PRODUCT(width, ...)                                 \
  if constexpr (Width == width && std::is_same_v<T, Half>)     \
    GK_PRODUCT_OF("f16", width, __VA_ARGS__);                  \
  if constexpr (Width == width && std::is_same_v<T, BFloat16>) \
  GK_PRODUCT_OF("bf16", width, __VA_ARGS__)

// Starts sums [64, Width] += left [64, 16] @ right [16, Width], for two descriptors. A thread has
// Width / 2 of the sums.
template <class T, int Width, bool LeftTransposed, bool RightTransposed>
__device__ __forceinline__ void start_product(float* sums, uint64_t left, uint64_t right) {
  static_assert(sizeof(T) == 2 && (Width == 64 || Width == 96 || Width == 128 || Width == 256));
  GK_PRODUCT(64, GK_FIRST_THIRTY "%30, %31}, %32, %33, 1, 1, 1, %34, %35;", GK_SIXTEEN(0),
             GK_SIXTEEN(16));
  GK_PRODUCT(96,
             GK_FIRST_THIRTY GK_TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47}, "
                                       "%48, %49, 1, 1, 1, %50, %51;",
             GK_SIXTEEN(0), GK_SIXTEEN(16), GK_SIXTEEN(32));
  GK_PRODUCT(128, GK_FIRST_SIXTY "%60, %61, %62, %63}, %64, %65, 1, 1, 1, %66, %67;",
             GK_SIXTY_FOUR(0));
  GK_PRODUCT(
      256,
      GK_FIRST_SIXTY GK_THIRTY(6, 7, 8) GK_THIRTY(
          9, 10,
          11) "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, %130, %131;",
      GK_SIXTY_FOUR(0), GK_SIXTY_FOUR(64));
}

}  // namespace gridkit

#else
#include <emulated_wgmma.h>
#endif

namespace gridkit {

// How a product is told of an operand: its address, the distances to the next panel and to the next
// 8 rows, all in chunks, and the permutation.
__device__ __forceinline__ uint64_t descriptor(const void* operand) {
  constexpr uint64_t kLayout = uint64_t(kPanelBytes / 16) << 16 |
                               uint64_t(8 * kPanelRowBytes / 16) << 32 | uint64_t(1) << 62;
  return (shared_address(operand) & 0x3ffff) / 16 | kLayout;
}

}  // namespace gridkit
