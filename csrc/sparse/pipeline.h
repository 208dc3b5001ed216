// What a block of either CUDA convolution kernel does: it streams its operands through stages of
// shared memory, multiplies them into a tile of sums in registers, and writes the tile out.
#pragma once

#include "sparse/chunks.h"

namespace gridkit {

// Of a block whose warps multiply each by itself. For those of 9.0, see warpgroups.h.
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

// The build defines this if it compiles conv_sm90a.cu, whose code runs on no other GPU than 9.0.
#ifdef GRIDKIT_WGMMA
template <class T>
constexpr bool kBuiltWithWgmma = sizeof(T) == 2;
#else
template <class T>
constexpr bool kBuiltWithWgmma = false;
#endif

template <class T>
bool has_wgmma(const Context& context) {
  return kBuiltWithWgmma<T> && device_facts(context).architecture == 90;
}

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

// What the pipeline asks of the warps that multiply each by itself. Their products are done when
// `multiply` returns.
struct LoneWarp {
  static constexpr int kThreads = kTileThreads, kLeastStages = 2;
  static constexpr bool kIsAsynchronous = false;

  template <class Stage>
  static __device__ Stage* first_stage() {
    return shared_memory<Stage>();
  }

  static __device__ void wait_for_a_stage(int stages) {
    if (stages == 2) wait_for_copies<0>();
    wait_for_copies<1>();
  }

  __device__ void wait_for_sums() {}
};

// Fills and multiplies a stage `steps` times, with the copies of the next stages in flight
// meanwhile. All stages are free again on return.
template <class Warp, class Stage, class Loader, class Multiply>
__device__ __forceinline__ void pipeline(Warp& warp, Stage* first, int stages, int steps,
                                         Loader& loader, const Multiply& multiply) {
  constexpr unsigned kSize = sizeof(Stage);
  const unsigned last = (stages - 1) * kSize;
#pragma unroll 1
  for (int step = 0; step < stages - 1; ++step) {
    if (step < steps) loader.start(first[step]), loader.finish(first[step]);
    commit_copies();
  }
  unsigned filled = last, consumed = 0;
#pragma unroll 1
  for (int left = steps; left > 0; --left) {
    Warp::wait_for_a_stage(stages);
    __syncthreads();
    // Whatever runs by itself is started first.
    if (Warp::kIsAsynchronous) multiply(*at_byte<Stage>(first, consumed));
    if (left >= stages) loader.start(*at_byte<Stage>(first, filled));
    commit_copies();
    if (!Warp::kIsAsynchronous) multiply(*at_byte<Stage>(first, consumed));
    if (left >= stages) loader.finish(*at_byte<Stage>(first, filled));
    warp.wait_for_sums();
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
template <class T, int Rows, int Width, class Warp>
struct TileExit {
  static constexpr int rows_that_fit(int rows) {
    const size_t room = Warp::kLeastStages * sizeof(typename Warp::Stage);
    return rows * (Width + 4) * sizeof(Wide<T>) <= room ? rows : rows_that_fit(rows / 2);
  }

  static constexpr int kRows = rows_that_fit(Rows);
  static constexpr int kAcross = Width / kChunk<T>, kDown = Warp::kThreads / kAcross;

  alignas(16) Wide<T> rows[kRows][Width + 4];

  // The first channel of each chunk that this thread is given.
  static __device__ int channel() { return threadIdx.x % kAcross * kChunk<T>; }

  // Calls write(row, sums) for each of those chunks. The stages are free again on return.
  template <class Write>
  __device__ __forceinline__ void pass(const Warp& warp, const Write& write) {
#pragma unroll 1
    for (int first = 0; first < Rows; first += kRows) {
      warp.each_sum([&](int row, int column, Wide<T> sum) {
        if (kRows == Rows || is_index(row - first, kRows)) rows[row - first][column] = sum;
      });
      __syncthreads();
      const bool is_spare = threadIdx.x >= kDown * kAcross;
#pragma unroll 1
      for (int row = threadIdx.x / kAcross; row < kRows && !is_spare; row += kDown) {
        write(first + row, Sums<T>::read(&rows[row][channel()]));
      }
      __syncthreads();
    }
  }
};

}  // namespace gridkit
