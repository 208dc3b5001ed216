// What a block of either CUDA convolution kernel does: it streams its operands through stages of
// shared memory, multiplies them into a tile of sums in registers, and writes the tile out.
#pragma once

#include "sparse/chunks.h"

namespace gridkit {

constexpr int kTileThreads = 128;
constexpr int kTileWarps = kTileThreads / kWarpSize;

// How many blocks an SM has the registers for. The widest tile needs 128 for its sums alone.
constexpr int resident_tiles(int width) { return width > 64 ? 2 : 3; }

// The terms of each sum that one tensor-core instruction adds, and the least that a stage holds.
template <class T>
constexpr int kMmaDepth = 2 * kChunk<T>;
template <class T>
constexpr int kStageDepth = 2 * kMmaDepth<T>;

template <class T>
__device__ __forceinline__ bool has_tensor_cores() {
  return compiled_architecture() >= (std::is_same_v<T, Half> ? 75 : 80);
}

__device__ __forceinline__ unsigned lane_index() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ unsigned warp_index() { return known_uniform(threadIdx.x / kWarpSize); }

// A thread finds its data at the same place in every stage, and keeps that place as a byte count.
template <class T>
__device__ __forceinline__ T* at_byte(void* stage, unsigned place) {
  return reinterpret_cast<T*>(static_cast<char*>(stage) + place);
}

// Three, if the resident blocks then still fit this GPU's shared memory, and else two.
inline int stages_that_fit(const Context& context, int width, int stage_bytes, int other_bytes) {
  constexpr int kReserved = 1024;  // What the driver takes for each block.
  const int each = shared_bytes_of_an_sm(context) / resident_tiles(width) - kReserved;
  return 3 * stage_bytes + other_bytes <= each ? 3 : 2;
}

// Fills and consumes a stage `steps` times, with the copies of the next stages in flight meanwhile.
// All stages are free again on return.
template <class Stage, class Loader, class Consume>
__device__ __forceinline__ void pipeline(Stage* first, int stages, int steps, Loader& loader,
                                         const Consume& consume) {
  constexpr unsigned kSize = sizeof(Stage);
  const unsigned last = (stages - 1) * kSize;
  unsigned filled = 0, consumed = kSize;
  steps = kept(steps);
#pragma unroll 1
  for (int step = 0; step < steps + stages - 1; ++step) {
    if (stages == 2) wait_for_copies<0>();
    wait_for_copies<1>();
    __syncthreads();
    if (step < steps) loader.start(*at_byte<Stage>(first, filled));
    commit_copies();
    if (step >= stages - 1) consume(*at_byte<Stage>(first, consumed));
    if (step < steps) loader.finish(*at_byte<Stage>(first, filled));
    filled = consumed;
    consumed = consumed == last ? 0 : consumed + kSize;
  }
  wait_for_copies<0>();
  __syncthreads();
}

// The tensor cores read the upper 19 bits of a float, so without this they would round down.
template <class T>
__device__ __forceinline__ Fragment rounded(Fragment words) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& word : words.at) word = round_to_tf32(bit_cast<float>(word));
  }
  return words;
}

// A tile's sums lie scattered over the threads. They pass through the free stages, some rows at a
// time, so that they leave as whole chunks of whole rows.
template <class T, int Rows, int Width>
struct TileExit {
  static constexpr int kRows = smaller<int>(Rows, 16384 / (Width * sizeof(Wide<T>)));
  static constexpr int kAcross = Width / kChunk<T>;

  alignas(16) Wide<T> rows[kRows][Width + 4];

  // The first channel of each chunk that this thread is given.
  static __device__ int channel() { return threadIdx.x % kAcross * kChunk<T>; }

  // Calls write(row, sums) for each of those chunks. The stages are free again on return.
  template <class Warp, class Write>
  __device__ __forceinline__ void pass(const Warp& warp, const Write& write) {
#pragma unroll 1
    for (int first = 0; first < Rows; first += kRows) {
      warp.each_sum([&](int row, int column, Wide<T> sum) {
        if (kRows == Rows || is_index(row - first, kRows)) rows[row - first][column] = sum;
      });
      __syncthreads();
#pragma unroll 1
      for (int row = threadIdx.x / kAcross; row < kRows; row += kTileThreads / kAcross) {
        write(first + row, Sums<T>::read(&rows[row][channel()]));
      }
      __syncthreads();
    }
  }
};

}  // namespace gridkit
