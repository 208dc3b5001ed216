// How a GPU's block walks over a run of rows [N, C]. A thread keeps one chunk of channels, so their
// factors stay in its registers, and a warp reads whole rows.
#pragma once

#include "common/chunk.h"

namespace gridkit {

template <class T>
struct RowWalk {
  int64_t rows, channels;
  int slabs;         // A row of more than 32 chunks is divided among so many blocks.
  int across, down;  // The block's threads, along a row and over the rows.
  int length;        // Of a run.
  bool chunked;

  RowWalk(In features, std::initializer_list<const void*> arrays)
      : rows(features.shape[0]), channels(features.shape[1]) {
    require(features.rank == 2 && channels <= 1 << 30, "features [N, C] of up to 2^30 channels");
    const int64_t chunks = larger<int64_t>(1, ceil_div(channels, kChunk<T>));
    slabs = int(ceil_div(chunks, kWarpSize));
    across = int(ceil_div(chunks, slabs)), down = kBlockSize / across;
    // About 1,000 blocks fill any GPU. A thread's sums stay short, whatever the rows.
    length = down * int(larger<int64_t>(8, smaller<int64_t>(rows * slabs / (1024 * down), 64)));
    chunked = true;
    for (const void* array : arrays) {
      chunked &= is_chunked(static_cast<const T*>(array), int(channels));
    }
  }

  LaunchShape shape(size_t shared_bytes = 0) const {
    const int64_t blocks = channels == 0 ? 0 : ceil_div(rows, length) * slabs;
    return {unsigned(blocks), kBlockSize, shared_bytes};
  }

  // A thread's part of one run.
  struct Part {
    int64_t run;
    int channel, count;  // Its first channel, and how many exist from there on.
    int steps;           // Its rows.
    int64_t at, apart;   // Its first element, and the distance to the next row's.
  };

  // `backwards` starts with the last run, which a pass before this one has left in the cache.
  __device__ Part part(bool backwards) const {
    const unsigned block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const int64_t run = block / slabs;
    const int row = threadIdx.x / across;
    const int channel = (block % slabs * across + threadIdx.x % across) * kChunk<T>;
    const int count = int(channels) - channel;
    const int steps = row < down && count > 0 ? steps_of(run, row) : 0;
    return {run, channel, count, steps, (run * length + row) * channels + channel, down * channels};
  }

  // The rows that each thread in this row of the block takes.
  __device__ int steps_of(int64_t run, int row) const {
    return (int(smaller<int64_t>(length, rows - run * length)) - row + down - 1) / down;
  }
};

// Shared memory in which the threads leave some sums for each of their channels.
template <class T, int Each>
struct BlockSums {
  Sums<T> of_threads[Each][kBlockSize];

  // Calls add(channel, at) for each channel of the block. at(which, row) is a thread's sum for it.
  template <class Add>
  __device__ __forceinline__ void each_channel(const RowWalk<T>& walk, const Add& add) const {
    __syncthreads();
    const int width = walk.across * kChunk<T>, own = threadIdx.x;
    const int channel = blockIdx.x % walk.slabs * width + own;
    if (own >= width || channel >= walk.channels) return;
    add(channel, [&](int which, int row) {
      return of_threads[which][row * walk.across + own / kChunk<T>].at[own % kChunk<T>];
    });
  }
};

// The sum of term(run) over all runs, by a warp.
struct ByLanes {
  template <class Term>
  __device__ __forceinline__ double sum(int64_t runs, const Term& term) const {
    double total = 0;
#pragma unroll 4
    for (int64_t run = threadIdx.x % kWarpSize; run < runs; run += kWarpSize) total += term(run);
    for (int step = 1; step < kWarpSize; step *= 2) total += shuffle_xor(total, step);
    return total;
  }

  __device__ bool leads() const { return threadIdx.x % kWarpSize == 0; }
};

}  // namespace gridkit
