// How a GPU's block walks over rows [N, C]. A thread keeps one chunk of channels, so their factors
// stay in its registers, and a warp reads whole rows.
#pragma once

#include "common/chunk.h"
#include "sparse/runs.h"

namespace gridkit {

template <class T>
struct RowThreads {
  int64_t channels;
  int slabs;         // A row of more than 32 chunks is divided among so many blocks.
  int across, down;  // The block's threads, along a row and over the rows. A few may be left over.

  explicit RowThreads(int64_t channels) : channels(channels) {
    require(channels <= 1 << 30, "up to 2^30 channels");
    const int64_t chunks = larger<int64_t>(1, ceil_div(channels, kChunk<T>));
    slabs = int(ceil_div(chunks, kWarpSize));
    across = int(ceil_div(chunks, slabs)), down = kBlockSize / across;
  }

  __device__ int row() const { return threadIdx.x / across; }
  __device__ int channel(unsigned block) const {
    return (block % slabs * across + threadIdx.x % across) * kChunk<T>;
  }
};

// A block takes one run.
template <class T>
struct RowWalk : RowThreads<T> {
  Runs runs;
  bool chunked = true;

  RowWalk(In features, In entries, In starts, std::initializer_list<const void*> arrays)
      : RowThreads<T>(features.shape[1]), runs(features, entries, starts, 0) {
    // About 1,000 blocks fill any GPU. A thread's sums stay short, whatever the rows.
    const int64_t steps = runs.rows * this->slabs / (1024 * this->down);
    runs.length = this->down * larger<int64_t>(8, smaller<int64_t>(steps, 64));
    for (const void* array : arrays) {
      chunked &= is_chunked(static_cast<const T*>(array), int(this->channels));
    }
  }

  LaunchShape shape(size_t shared_bytes = 0) const {
    const int64_t blocks = this->channels == 0 ? 0 : runs.count() * this->slabs;
    return {unsigned(blocks), kBlockSize, shared_bytes};
  }

  // A thread's part of one run.
  struct Part {
    int64_t number;
    Runs::Run run;
    int channel, count;  // Its first channel, and how many exist from there on.
    int row, steps;      // Its first row in the run, and how many it has.
  };

  // `backwards` starts with the last run, which a pass before this one has left in the cache.
  __device__ Part part(bool backwards) const {
    const unsigned block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Runs::Run run = runs[block / this->slabs];
    const int row = this->row(), down = this->down, channel = this->channel(block);
    const int count = int(this->channels) - channel;
    const int steps = row < down && count > 0 ? (run.rows - row + down - 1) / down : 0;
    return {block / this->slabs, run, channel, count, row, steps};
  }

  // The thread's first element in one of its rows.
  __device__ int64_t at(const Part& part, int step) const {
    return runs.row(part.run.begin + part.row + step * this->down) * this->channels + part.channel;
  }
};

// Shared memory in which the threads leave some sums for each of their channels.
template <class T, int Each, class A = Wide<T>>
struct BlockSums {
  Run<A, kChunk<T>> of_threads[Each][kBlockSize];

  // Calls add(channel, at) for each channel of the block. at(which, row) is a thread's sum for it.
  template <class Add>
  __device__ __forceinline__ void each_channel(const RowThreads<T>& walk, const Add& add) const {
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
  static constexpr int kBatch = 8;  // Terms whose loads are in flight together.

  template <class Term>
  __device__ __forceinline__ double sum(int64_t runs, const Term& term) const {
    double total = 0;
    for (int64_t first = threadIdx.x % kWarpSize; first < runs; first += kBatch * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t run = first + i * kWarpSize;
        const double own = term(smaller(run, runs - 1));
        total += run < runs ? own : 0;
      }
    }
    for (int step = 1; step < kWarpSize; step *= 2) total += shuffle_xor(total, step);
    return total;
  }

  __device__ bool leads() const { return threadIdx.x % kWarpSize == 0; }
};

}  // namespace gridkit
