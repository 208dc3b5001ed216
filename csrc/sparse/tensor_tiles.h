// Moving tiles into shared memory and from there into tensor-core fragments. The geometry is in
// bytes, so one code serves the 16-bit types and TF32, which is stored as float.
#pragma once

#include "sparse/tiles.h"

namespace gridkit {

constexpr int kTensorThreads = 128;
constexpr int kTensorArchitecture = 80;

template <class T>
constexpr int kChunk = 16 / sizeof(T);  // The elements of one 16-byte access.
template <class T>
constexpr int kMmaDepth = 2 * kChunk<T>;
template <class T>
constexpr int kStageDepth = 2 * kMmaDepth<T>;

template <class T>
struct alignas(16) Chunk {
  T at[kChunk<T>];
};

// Whether rows of this length at this address can be moved 16 bytes at a time.
template <class T>
GK_SHARED_FN bool is_chunked(const T* address, int length) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0 && length % kChunk<T> == 0;
}

// Starts to copy the chunk of `row` at `at`, with zeros from `length` on. A length of 0 stands for
// a row that does not exist, which must still have a valid address.
template <class T>
__device__ __forceinline__ void stage_chunk(T* to, const T* row, int at, int length, bool chunked) {
  if (chunked) return copy_async(to, at < length ? row + at : row, at < length);
#pragma unroll 1
  for (int e = 0; e < kChunk<T>; ++e) to[e] = at + e < length ? row[at + e] : T{};
}

// A stage of an operand whose rows run along the sum. The padding avoids bank conflicts.
template <class T, int Width>
struct alignas(16) DepthRows {
  T at[kStageDepth<T>][Width + 8];

  // row(d) is the address of row d, and rows from `depth` on are zeros.
  template <class Row>
  __device__ __forceinline__ void stage(const Row& row, int depth, int first, int length,
                                        bool chunked) {
    constexpr int kAcross = Width / kChunk<T>;
    static_assert(kStageDepth<T> * kAcross % kTensorThreads == 0);
#pragma unroll
    for (int round = 0; round < kStageDepth<T> * kAcross / kTensorThreads; ++round) {
      const int item = round * kTensorThreads + threadIdx.x;
      const int d = item / kAcross, c = item % kAcross * kChunk<T>;
      stage_chunk(&at[d][c], row(d < depth ? d : 0), first + c, d < depth ? length : 0, chunked);
    }
  }

  // The right-hand fragments of 16 columns: registers 0 and 1 for the first 8, 2 and 3 for the
  // rest.
  __device__ __forceinline__ Fragment fragment(int d, int column) const {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (sizeof(T) == 2) {
      return load_matrices_transposed(&at[d + lane % 16][column + lane / 16 * 8]);
    } else {
      Fragment words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words.at[i] = round_to_tf32(at[d + lane % 4 + i % 2 * 4][column + lane / 4 + i / 2 * 8]);
      }
      return words;
    }
  }
};

// sums[0] and sums[1] += left @ right, for the two halves of the right side's 16 columns.
template <class T>
__device__ __forceinline__ void multiply_16_columns(float (*sums)[4], const Fragment& left,
                                                    const Fragment& right) {
  multiply_accumulate(T{}, sums[0], left, right.at[0], right.at[1]);
  multiply_accumulate(T{}, sums[1], left, right.at[2], right.at[3]);
}

// Steps through the input channels of each offset in a set.
struct Cursor {
  uint32_t offsets;
  int channel;

  __device__ uint32_t bit() const { return offsets & (0 - offsets); }

  // Returns whether that began the next offset.
  __device__ bool advance(int step, int channels) {
    channel += step;
    if (channel < channels) return false;
    channel = 0, offsets &= offsets - 1;
    return true;
  }
};

// Calls produce(stage) and consume(stage) `steps` times each, with the copies of the next stages
// in flight while one is consumed. All stages are free again on return.
template <int Stages, class Produce, class Consume>
__device__ __forceinline__ void pipeline(int steps, const Produce& produce,
                                         const Consume& consume) {
#pragma unroll 1
  for (int step = 1 - Stages; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies<Stages - 2>();
      __syncthreads();
    }
    if (step + Stages - 1 < steps) produce((step + Stages - 1) % Stages);
    commit_copies();
    if (step >= 0) consume(step % Stages);
  }
  wait_for_copies<0>();
  __syncthreads();
}

}  // namespace gridkit
